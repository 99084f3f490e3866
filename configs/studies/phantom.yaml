# Synthetic cines of four vendors. With no manifest, the study draws its own.
protocol: leave_one_out
phantom: 6
methods: [unet, sdnet]
jobs: 2
data:
  patch_size: [80, 80]
training:
  minutes: 1
  validations: 2
