method: medisent.apps.registration.method:RegistrationMethod
wiring: pairs
description: Aligns two modalities by their content
references:
  - Qin et al., Unsupervised deformable registration for multi-modal images via disentangled representations, IPMI 2019
data:
  gin: 0.6
  curve: 0.5
  elastic: 0
  zoom: 1.15
  artefacts: {}
training:
  keep: last
  weights:
    reconstruction: 5
    cycle: 2
    content_regression: 0.2
    style_regression: 0.3
    style_prior: 0.01
    realism: 1
    structure: 0.2
    content_adversary: 0.1
    critic: 1
    content_critic: 1
    invariance: 1
    known_warp: 1
    content: 1
    smoothness: 0.5
