# Labelled cine MR (ACDC) and unlabelled LGE (EMIDEC). No LGE label is read, and the last weights count.
model:
  pseudo_labels: 0.5
  pseudo_start: 0.4
data:
  source: cine
  target: lge
  validation: 0
  spacing_mm: [1.5, 1.5]
  patch_size: [80, 80]
  gin: 0.35
  stains: 0.5
training:
  minutes: 28
  batch_size: 6
