# One change at a time, from three labelled ACDC patients.
# `docs/how-to/generalisation.md` gives the manifests and the results.
# The steps are equal, so that runs.csv shows what each change costs.
protocol: one_source
domains: [siemens]
test_sources: true
recipe: acdc_three_labelled
jobs: 2
model: {flips: false}
data: {swell: 0.7}
training: {steps: 600}
methods:
  unet:
  sdnet:
  unprotected: {bundle: sdnet, model: {protected: false}}
  labels_only: {bundle: sdnet, model: {pseudo_labels: 0}}
  factors: {bundle: sdnet, model: {factors: 3}}
  adversary: {bundle: sdnet, model: {adversary: true, unlabelled: 2}}
  equivariance: {bundle: sdnet, model: {equivariance: true}}
  temporal: {bundle: sdnet, model: {temporal: 1}}
  no_swell: {bundle: unet, data: {swell: 0}}
  mild_contrast: {bundle: unet, data: {gin: 0, gain: 1.3}}
  fourier: {bundle: unet, data: {fourier: 0.3}}
  dct: {bundle: unet, data: {dct: 0.3}}
  mixstyle: {bundle: unet, model: {mixstyle: 0.5}}
  bigaug: {bundle: unet, data: {bigaug: 0.5}}
  resolution: {bundle: unet, data: {resolution: 1}}
  curve: {bundle: unet, data: {curve: 0.3}}
  new_norms: {weights_of: sdnet, adapt_norm: true}
  tuned: {weights_of: sdnet, model: {adapt_steps: 2}}
