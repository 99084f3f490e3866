# A `unet` to judge healthiness with. It keeps every part of its mask, so that no remnant is hidden.
model:
  largest_component: false
data:
  patch_size: [80, 80]
  rotation_degrees: 20
  zoom: 1.25
  gain: 1.3
training:
  minutes: 4
  seed: 1
