method: medisent.apps.pseudo_healthy.method:PseudoHealthyMethod
wiring: masks
description: Segments a lesion, and shows the scan without it
references:
  - Xia et al., Pseudo-healthy synthesis with pathology disentanglement and adversarial learning, Medical Image Analysis 64, 2020
model:
  largest_component: false
data: {gin: 0, gain: 1.3, gamma: 1.5, zoom: 1.25}
training:
  keep: last
  weights:
    segmentation: 1
    presence: 0.2
    no_lesion: 1
    reconstruction: 10
    healthy_cycle: 10
    inpainting: 10
    texture: 30
    realism: 0.1
    healthy_realism: 0.02
    mask_realism: 0.02
    critic: 1
    consistency: 0.5
    domain_adversary: 0.05
  ramped: [presence, realism, healthy_realism, mask_realism, consistency]
needs:  # the configs list these terms only if their option is on
  consistency: consistency
  domain_adversary: domain_adversary
