# What a registration bundle has in place of the ids of prediction.yaml and its two users.
preprocessing:
  _target_: Compose
  map_items: false
  transforms:
    - {_target_: medisent.tasks.transforms.ToPairGridd, data: "@data"}
postprocessing:
  _target_: medisent.tasks.transforms.ToDisplacementd
dataset:
  _target_: Dataset
  data: $wiring.pairs(@data, @manifest, @dataset_dir, @split)
  transform: "@preprocessing"
