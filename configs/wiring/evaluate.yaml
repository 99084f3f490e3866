tolerance_mm: 2.0
dataset:
  _target_: Dataset
  data: $wiring.scans(@data, @manifest, @dataset_dir, @split, None, @output_dir)
  transform: "@preprocessing"
evaluator:
  _target_: medisent.wiring.Scorer
  segmenter: "@segmenter"
  dataset: "@dataset"
  output_dir: "@output_dir"
  tolerance_mm: "@tolerance_mm"
  overwrite: "@overwrite"
