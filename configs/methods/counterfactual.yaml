method: medisent.apps.counterfactual.method:CounterfactualMethod
options: [do, given]
description: Shows what a scan would look like, had one of its attributes been another
references:
  - Pawlowski et al., Deep structural causal models for tractable counterfactual inference, NeurIPS 2020
  - Monteiro et al., Measuring axiomatic soundness of counterfactual image models, ICLR 2023
  - De Sousa Ribeiro et al., High fidelity image counterfactuals with probabilistic causal models, ICML 2023
parts: {"train::augmentation": []}
data:
  mirror: false
  normalisation: window
training:
  minutes: 6
  batch_size: 64
  optimizer: adamw
  learning_rate: 0.002
  weight_decay: 0.01
  clip: 300
  keep: last
  weights:
    reconstruction: 1
    kl: 3
    independence: 1000
    sparsity: 10
    effectiveness: 50
    attributes: 1
    gain: 1
    reader: 1
  ramped: [effectiveness]
