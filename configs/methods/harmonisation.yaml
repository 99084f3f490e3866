method: medisent.apps.harmonisation.method:HarmonisationMethod
options: [site, reference]
description: Renders a scan in another site's contrast
references:
  - Dewey et al., A disentangled latent space for cross-site MRI harmonization, MICCAI 2020
  - Zuo et al., Unsupervised MR harmonization by learning disentangled representations using information bottleneck theory, NeuroImage 243, 2021
parts: {"train::augmentation": []}
data:
  normalisation: percentile
  mirror: true
  patch_size: [48]
training:
  minutes: 6
  keep: last
  muon_rate: 0.005
  learning_rate: 0.001
  momentum: 0.6
  weight_decay: 0
  weights:
    reconstruction: 10
    invariance: 0.5
    realism: 0.2
    structure: 0.5
    critic: 1
  ramped: [realism]
  ramp: [0.05, 0.25]
