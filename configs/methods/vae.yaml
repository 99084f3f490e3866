method: medisent.apps.representation.vae:VAEMethod
description: Encodes an image as a vector, under one of sixteen objectives
references:
  - Kingma and Welling, Auto-encoding variational Bayes, ICLR 2014
  - Chen et al., Isolating sources of disentanglement in variational autoencoders, NeurIPS 2018
  - Zhao et al., Longitudinal self-supervised learning, Medical Image Analysis 71, 2021
model:
  widths: [8, 16, 32]
parts: {"train::augmentation": []}
data:
  mirror: false
training:
  minutes: 5
  batch_size: 64
  optimizer: adamw
  learning_rate: 0.002
  weight_decay: 0
  clip: 300
  keep: last
  weights:
    reconstruction: 1
    kl: 1
    beta_kl: 8
    capacity: 30
    dip_i: 10
    dip_ii: 30
    critic_tc: 20
    code_critic: 1
    code_information: 0.5
    total_correlation: 8
    dimension_kl: 0.5
    category_capacity: 30
    relevance: 10
    relevance_entropy: 1
    waiting_kl: 0.5
    concept_prior: 30
    graph_fit: 10
    mask: 10
    acyclicity: 300
    group_feature: 0.1
    hessian: 40
    commutator: 0
    projection: 30
    abel: 1
    order: 1
    agreement: 10
    invariance: 5
    partition: 1
    balance: 5
