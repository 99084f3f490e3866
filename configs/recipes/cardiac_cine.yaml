# How the trained `cardiac_cine` bundle is made from `sdnet`, on ACDC's short-axis cine MR. Its
# model card has the commands.
model:
  widths: [32, 64, 128, 128]
  decoded: 1
  rebuilding: 0.1
  consistency: 1
  pseudo_labels: 0
  read_tied: true
  flips: false
  each_class: true
  fast: true
  margin: 20
data:
  spacing_mm: [1.4]
  patch_size: [128]
  ends: 0.25
  elastic: 0.3
  bigaug: 0.05
  gin: 0.4
  stains: 0.4
  curve: 0.1
training:
  minutes: 118
  batch_size: 10
  learning_rate: 0.002
  muon_rate: 0.01
  averaging: 0.998
  validations: 12
  keep: last
