# Xia et al. 2020: the generator redraws the whole image, against a WGAN-GP critic. It needs a GPU.
model:
  gated: false
  adversary: wgan_gp
  critic_steps: 5
  diseased: 4
  stem_stride: 1
  generator_widths: [32, 64, 128]
  reconstructor_widths: [32, 64, 128]
  critic_widths: [32, 64, 128, 256]
training:
  steps: 200000
  optimizer: adamw
  learning_rate: 1.0e-5
  weight_decay: 0
  schedule: constant
  ramped: []
  weights:
    {segmentation: 10, realism: 2, reconstruction: 20, healthy_realism: 1, healthy_cycle: 10,
     no_lesion: 10, mask_realism: 1}
