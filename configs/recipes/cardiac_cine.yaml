# How the trained `cardiac_cine` bundle was made from `sdnet`, on ACDC's short-axis cine MR.
model:
  widths: [32, 64, 128, 128]
  tissues: false
  style_dims: 8
  decoder_width: 8
  decoded: 1
  consistency: 1
  pseudo_labels: 0
  read_tied: true
  flips: false
  each_class: true
  fast: true
  margin: 20
data: {spacing_mm: [1.4], patch_size: [128], elastic: 0.3, bigaug: 0.05}
training:
  minutes: 112
  batch_size: 10
  muon_rate: 0.015
  averaging: 0.998
  validations: 16
  keep: last
  weights: {kl: 0.0003, latent: 0.1, invariance: 0.4, smoothness: 0.1}
