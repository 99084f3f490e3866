method: medisent.methods.sdnet:SDNetMethod
description: Segments from binary anatomy channels, kept apart from a style vector
references:
  - Chartsias et al., Disentangled representation learning in cardiac image analysis, Medical Image Analysis 58, 2019
training:
  weights:
    segmentation: 1
    tied: 1
    reconstruction: 1
    kl: 0.0003
    latent: 0.1
    invariance: 0.4
    smoothness: 0.1
    realism: 0.02
    critic: 1
  ramped: [invariance, smoothness, realism]
