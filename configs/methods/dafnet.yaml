method: medisent.apps.segmentation.dafnet.method:DAFNetMethod
wiring: masks
description: Segments from several modalities, which may be misaligned or missing
references:
  - Chartsias et al., Disentangle, align and fuse for multimodal and semi-supervised image segmentation, IEEE Transactions on Medical Imaging 40(3), 2021
data:
  loose_channels: true
training:
  weights:
    segmentation: 1
    fused: 0.5
    alone: 1
    agreement: 0.3
    centring: 1
    reconstruction: 2
    kl: 0.0003
    latent: 0.05
  ramped: [agreement]
  ramp: [0.02, 0.2]
