# Spinal grey and white matter, with one site left out at a time.
protocol: leave_one_out
methods: [unet, sdnet, dgnet, vmfnet]
jobs: 2
recipe: spinal
