# What a registration bundle has in place of the ids of prediction.yaml.
prediction:
  preprocessing:
    _target_: Compose
    map_items: false
    transforms:
      - {_target_: medisent.inference.transforms.ToPairGridd, data: "@data"}
  postprocessing:
    _target_: medisent.inference.transforms.ToDisplacementd
  dataset:
    _target_: Dataset
    data: $bundle.pairs(@data, @manifest, @dataset_dir, @split)
    transform: "@preprocessing"
