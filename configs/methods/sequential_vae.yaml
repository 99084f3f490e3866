method: medisent.apps.representation.sequential:SequentialMethod
description: Encodes a cine as one static code, and a dynamic code for each frame
references:
  - Li and Mandt, Disentangled sequential autoencoder, ICML 2018
  - Zhu et al., S3VAE, CVPR 2020
model:
  widths: [8, 16, 32]
parts: {"train::augmentation": []}
data:
  mirror: false
training:
  minutes: 5
  batch_size: 64
  optimizer: adamw
  learning_rate: 0.002
  weight_decay: 0
  clip: 300
  keep: last
  weights:
    reconstruction: 1
    kl: 1
    dynamic_kl: 1
    steadiness: 10
    dependence: 2
    centring: 10
