# Low-grade glioma on FLAIR, with one hospital left out at a time.
protocol: leave_one_out
methods: [unet, sdnet]
jobs: 2
model:
  largest_component: true
data:
  patch_size: [80, 80]
  rotation_degrees: 20
  zoom: 1.25
  gain: 1.3
  gin: 0.2
  elastic: 0.7
training:
  minutes: 2.5
  validations: 1
