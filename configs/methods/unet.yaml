method: medisent.apps.segmentation.unet:UNetMethod
wiring: masks
description: The baseline, with SDNet's encoder, augmentation and clean-up
references:
  - Ronneberger et al., U-Net, MICCAI 2015
training:
  weights:
    segmentation: 1
    deep_supervision: 1
    consistency: 0.5
    domain_adversary: 0.05
  ramped: [consistency]
