evaluator:
  _target_: medisent.wiring.TableWriter
  segmenter: "@segmenter"
  dataset: "@dataset"
  output_dir: "@output_dir"
  overwrite: "@overwrite"
