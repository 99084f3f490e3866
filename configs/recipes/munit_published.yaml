# Huang et al. 2018: a set of networks for each modality, with its widths, weights and optimizer,
# and the cycle term on. It needs a GPU.
model:
  shared: false
  content_channels: 128
  decoder_width: 256
  blocks: [4, 4]
  critic_widths: [64, 128, 256, 512]
  critic_scales: 3
  translated: 1
  pseudo_labels: 0
training:
  steps: 200000
  optimizer: adamw
  learning_rate: 1.0e-4
  momentum: 0.5
  weight_decay: 1.0e-4
  weights:
    {reconstruction: 10, cycle: 10, content_regression: 1, style_regression: 1, realism: 1,
     task: 1, content_adversary: 1, structure: 0, style_prior: 0}
