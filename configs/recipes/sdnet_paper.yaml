# The form of Chartsias et al. 2019, at a size for minutes on a CPU: the encoder gives eight free
# channels, which are rounded; a segmentor reads them; and a critic judges its masks.
model:
  anatomy_channels: 8
  binarisation: round
  tied: false
  cross_style: false
  segmentor_widths: [16]
  style_dims: 8
  decoder_width: 8
  adversary: true
  unlabelled: 2
  pseudo_labels: 0
training:
  weights: {reconstruction: 1, latent: 0.1, kl: 0.001, smoothness: 0}
