evaluator:
  _target_: medisent.wiring.FieldWriter
  segmenter: "@segmenter"
  dataset: "@dataset"
  output_dir: "@output_dir"
  overwrite: "@overwrite"
