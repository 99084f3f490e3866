method: medisent.apps.translation.method:MUNITMethod
wiring: masks
description: Translates between two modalities, and segments the one that has no labels
references:
  - Huang et al., Multimodal unsupervised image-to-image translation, ECCV 2018
  - Yang et al., Unsupervised domain adaptation via disentangled representations, MICCAI 2019
  - Chen et al., Unsupervised multi-modal style transfer for cardiac MR segmentation, STACOM 2019
model:
  unlabelled: 0
  pseudo_labels: 0.4
training:
  keep: last
  weights:
    segmentation: 1
    task: 0.4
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
    consistency: 0.5
    domain_adversary: 0.05
  ramped: [task, consistency]
needs:  # the configs list these terms only if their option is on
  consistency: consistency
  domain_adversary: domain_adversary
