site: null
reference: null
evaluator:
  _target_: medisent.wiring.HarmonisedWriter
  segmenter: "@segmenter"
  dataset: "@dataset"
  output_dir: "@output_dir"
  overwrite: "@overwrite"
  site: "@site"
  reference: "@reference"
