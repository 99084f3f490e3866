method: medisent.apps.segmentation.vmfnet:VMFNetMethod
wiring: masks
description: Segments from each voxel's likelihood under a few learned kernels; needs no domains
references:
  - Liu et al., vMFNet, compositionality meets domain-generalised segmentation, MICCAI 2022
training:
  weights:
    segmentation: 1
    reconstruction: 1
    cluster: 1
    consistency: 0.5
    domain_adversary: 0.05
  ramped: [consistency]
needs:  # the configs list these terms only if their option is on
  consistency: consistency
  domain_adversary: domain_adversary
