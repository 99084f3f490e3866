method: medisent.apps.representation.infogan:InfoGANMethod
description: Generates images from codes that can be read back from them
references:
  - Chen et al., InfoGAN, NeurIPS 2016
  - Lin et al., InfoGAN-CR and ModelCentrality, ICML 2020
  - Wei et al., Orthogonal Jacobian regularization for unsupervised disentanglement in image generation, ICCV 2021
parts: {"train::augmentation": []}
data:
  mirror: false
training:
  minutes: 4
  batch_size: 32
  optimizer: adamw
  learning_rate: 0.001
  momentum: 0.5
  weight_decay: 0
  clip: 10
  keep: last
  weights:
    realism: 1
    critic: 1
    information: 0.5
    category: 1
    contrastive: 0.5
    orojar: 1
    simplicity: 0.5
    bottleneck: 0.1
    shape: 0.5
  ramped: [contrastive, orojar]
