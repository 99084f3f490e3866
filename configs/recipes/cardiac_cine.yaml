# How the trained `cardiac_cine` bundle was made from `sdnet`, on ACDC's short-axis cine MR.
model:
  widths: [16, 32, 64, 128, 128]
  stem_stride: 1
  flips: false
  each_class: true
  fast: true
  margin: 20
data:
  spacing_mm: [1.4]
  # Smaller patches seldom show the stomach or a kidney, which are then taken for a heart.
  patch_size: [128]
  foreground: 0.7
  # Random contrasts and scar-like stains make it hold up on late gadolinium enhancement.
  gin: 0.25
  stains: 0.4
training:
  minutes: 78
  batch_size: 5
  learning_rate: 0.002
  muon_rate: 0.015
  averaging: 0.998
  validations: 6
  keep: last
