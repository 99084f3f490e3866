# Spinal grey and white matter.
model:
  local_contrast: 8  # at some sites the cord is almost as bright as the fluid around it
data:
  validation: 0  # each site is one person
  spacing_mm: [0.3, 0.3]  # finer than any scan, since the horns are a voxel or two wide
  patch_size: [80, 80]
  foreground: 0.9
  rotation_degrees: 15
  zoom: 1.15
  swell: 0.4
  elastic: 0
  gamma: 2.5
  gain: 1.3
  gin: 0.2
  curve: 0.25
training:
  minutes: 2
