# The entries of train.json that a user may change, and that a run stores. A method's YAML changes
# them by the settings of catalogue/shorthands.py, or by `parts`.
optimizer:
  _target_: medisent.optimizers.Muon
  params: $@network.parameters()
  lr: 0.003
  muon_lr: 0.03
  momentum: 0.9
  weight_decay: 0.05
lr_scheduler: {_target_: medisent.optimizers.WarmupDecay, optimizer: "@optimizer"}
train::preprocessing:
  _target_: Compose
  map_items: false
  transforms:
    - _target_: medisent.inference.transforms.LoadImaged
    - {_target_: medisent.inference.transforms.ToNetworkGridd, data: $@plan.data}
train::augmentation:
  - {_target_: torchio.RandomBiasField, coefficients: 0.3, order: 2, p: $@plan.chosen.bias_field}
  - {_target_: torchio.RandomGhosting, axes: [0, 1], intensity: [0.1, 0.6], p: $@plan.chosen.ghosting}
  - {_target_: torchio.RandomMotion, degrees: 3, translation: 3, num_transforms: 1, p: $@plan.chosen.motion}
  - {_target_: torchio.RandomSpike, intensity: [0.05, 0.3], p: $@plan.chosen.spike}
  - _target_: medisent.data.augmentation.RandWarp
    rotation_degrees: $@plan.chosen.rotation_degrees
    zoom: 1.4
    prob: $@plan.chosen.warp
    elastic: $@plan.chosen.elastic
  - {_target_: medisent.data.augmentation.RandNoise, deviation: $@plan.chosen.noise}
  - {_target_: medisent.data.augmentation.RandGamma, gamma: $@plan.chosen.gamma}
  - {_target_: medisent.data.augmentation.RandGain, gain: $@plan.chosen.gain}
  - {_target_: medisent.data.augmentation.RandGIN, prob: $@plan.chosen.gin}
validate::key_metric:
  val_score: {_target_: medisent.engine.validator.Score}
