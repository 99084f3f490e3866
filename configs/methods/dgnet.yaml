method: medisent.apps.segmentation.dgnet:DGNetMethod
wiring: masks
description: Meta-learns across domains, with low-rank content and a style code for the domain
references:
  - Liu et al., Semi-supervised meta-learning with disentanglement for domain-generalised medical image segmentation, MICCAI 2021
training:
  weights:
    segmentation: 1
    reconstruction: 0.2
    domain: 0.1
    kl: 0.0003
    hsic: 0.02
    rank: 0.02
    consistency: 0.5
    domain_adversary: 0.05
  ramped: [consistency]
needs:  # the configs list these terms only if their option is on
  consistency: consistency
  domain_adversary: domain_adversary
