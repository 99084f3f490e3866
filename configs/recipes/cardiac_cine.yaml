# How the trained `cardiac_cine` bundle was made from `sdnet`, on ACDC's short-axis cine MR.
model:
  widths: [16, 32, 64, 128, 128]
  stem_stride: 1
  flips: false
  each_class: true
  fast: true
  margin: 20
# Random contrasts and scar-like stains make it hold up on late gadolinium enhancement.
data: {spacing_mm: [1.4], patch_size: [96], gin: 0.3, stains: 0.5}
training:
  minutes: 105
  muon_rate: 0.02
  averaging: 0.998
  validations: 8
  keep: last
