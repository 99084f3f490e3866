# What a bundle that makes no masks has in place of the ids of prediction.yaml and its users.
modality: null
series: null
postprocessing: {_target_: Identity}
dataset:
  _target_: Dataset
  data: $wiring.scans(@data, @manifest, @dataset_dir, @split, @series, @output_dir, @modality)
  transform: "@preprocessing"
