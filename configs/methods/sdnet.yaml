method: medisent.apps.segmentation.sdnet.method:SDNetMethod
wiring: masks
description: Splits a scan into class channels, tissue channels and a style vector
references:
  - Chartsias et al., Disentangled representation learning in cardiac image analysis, Medical Image Analysis 58, 2019
model:
  unlabelled: 0
  pseudo_labels: 0.4
training:
  weights:
    segmentation: 1
    tied: 2
    deep_supervision: 1
    reconstruction: 1
    edges: 2
    clustering: 1
    kl: 0.0001
    beta_kl: 0.0012
    capacity: 0.01
    dip_i: 0.003
    dip_ii: 0.01
    critic_tc: 0.006
    code_critic: 1
    code_information: 0.0003
    total_correlation: 0.002
    dimension_kl: 0.0003
    latent: 0.1
    invariance: 0.12
    smoothness: 0.02
    realism: 0.02
    critic: 1
    consistency: 0.5
    domain_adversary: 0.05
    equivariance: 0.3
    temporal: 0.2
  ramped: [invariance, smoothness, realism, consistency, equivariance, temporal]
needs:  # the configs list these terms only if their option is on
  edges: tissues
  clustering: tissues
  deep_supervision: deep_supervision
  consistency: consistency
  domain_adversary: domain_adversary
  beta_kl: "regulariser: beta"
  capacity: "regulariser: annealed"
  dip_i: "regulariser: dip_i"
  dip_ii: "regulariser: dip_ii"
  critic_tc: "regulariser: factor"
  code_critic: "regulariser: factor"
  code_information: "regulariser: tc"
  total_correlation: "regulariser: tc"
  dimension_kl: "regulariser: tc"
  realism: adversary
  critic: adversary
  equivariance: equivariance
  temporal: temporal
