# Soft-tissue sarcoma from T1 and PET, for `dafnet`, and for the `unet` beside it.
model:
  largest_component: true
data:
  channels: [t1, pet]
  validation: 0
  normalisation: percentile
  gain: 1.3
  gamma: 1.4
  gin: 0
  artefacts: {}
training:
  minutes: 10
