# Diagnosis and phase cause the left ventricle's volume, which is read from each label.
model:
  graph:
    lv_ml: [group, phase]
    image: [lv_ml]
  centred: label
  latents: 4
  widths: [16, 32, 48]
data:
  normalisation: percentile
  spacing_mm: [2.5]
  patch_size: [48]
  rotation_degrees: 30
  gamma: 1.3
training:
  minutes: 4
  batch_size: 64
  weights: {effectiveness: 100, independence: 3000, sparsity: 0}
