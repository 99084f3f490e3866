# Soft-tissue sarcoma: labelled T1, and the unlabelled CT of other subjects.
model:
  spatial_dims: 2
  largest_component: true
  pseudo_labels: 0.4
data:
  source: t1
  target: ct
  validation: 0
  patch_size: [48, 48]
  gin: 0.35
  stains: 0.5
  artefacts: {}
training:
  minutes: 10
