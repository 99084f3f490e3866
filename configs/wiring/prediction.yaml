# What inference.json and evaluate.json share. An id with ~ gets its entry from the settings.
split: null
modality: null
series: null
model: ~
data: ~
network_def: ~
preprocessing: ~
inferer: ~
postprocessing: {_target_: Identity}
dataset:
  _target_: Dataset
  data: $bundle.scans(@bundle, @model, @data, @manifest, @dataset_dir, @split, @series, @modality, @output_dir)
  transform: "@preprocessing"
evaluator:
  _target_: ~
  bundle_root: "@bundle_root"
  sections: {model: "@model", data: "@data"}
  network: "@network_def"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  dataset: "@dataset"
  device: "@device"
  output_dir: "@output_dir"
  overwrite: "@overwrite"
initialize: [$bundle.initialize()]
run: [$@evaluator.run()]
