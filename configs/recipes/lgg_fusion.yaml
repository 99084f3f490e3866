# Glioma from several sequences, for `dafnet`, and for the `unet` beside it.
model:
  largest_component: true
data:
  patch_size: [80, 80]
  rotation_degrees: 20
  zoom: 1.25
  gain: 1.3
  elastic: 0.7
training:
  minutes: 8
  keep: last
  validations: 2
