method: medisent.apps.segmentation.unet:UNetMethod
wiring: masks
description: The baseline, with SDNet's encoder, augmentation and post-processing
references:
  - Ronneberger et al., U-Net, MICCAI 2015
training:
  weights:
    segmentation: 1
    deep_supervision: 1
    consistency: 0.5
    domain_adversary: 0.05
  ramped: [consistency]
needs:  # the configs list these terms only if their option is on
  deep_supervision: deep_supervision
  consistency: consistency
  domain_adversary: domain_adversary
