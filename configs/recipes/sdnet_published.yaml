# The sizes and losses of Chartsias et al. 2019. It is made for a GPU and hours of training.
model:
  widths: [64, 128, 256, 512, 1024]
  stem_stride: 1
  anatomy_channels: 8
  binarisation: round
  tied: false
  cross_style: false
  segmentor_widths: [64, 64]
  style_dims: 8
  decoder_width: 8
  decoder_blocks: 4
  decoded: 4
  unlabelled: 4
  adversary: true
  pseudo_labels: 0
  consistency: 0
  critic_widths: [64, 128, 256, 512]
  flips: false
  largest_component: false
data:
  spacing_mm: [1.37, 1.37]
  patch_size: [224, 224]
  percentiles: [5, 95]
  rotation_degrees: 90
  mirror: false
  zoom: 1
  gamma: 1
  gain: 1
  noise: 0
  gin: 0
  elastic: 0
  artefacts: {}
training:
  steps: 100000
  validations: 100
  batch_size: 4
  optimizer: adamw
  learning_rate: 0.0001
  momentum: 0.5
  weight_decay: 0
  schedule: constant
  clip: 1000
  averaging: 0
  weights: {segmentation: 10, realism: 10, reconstruction: 1, latent: 1, kl: 0.01, smoothness: 0}
  ramped: []
