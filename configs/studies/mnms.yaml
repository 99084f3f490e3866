# M&Ms, with one vendor left out at a time. Make the manifest with `medisent manifest mnms`.
protocol: leave_one_out
methods: [unet, sdnet, dgnet, vmfnet]
labelled: [0.02, 0.05, 1.0]
# Validation labels would outnumber the 2%, so those subjects are pooled with the training ones.
train_on: [train, val]
data:
  validation: 0
training:
  minutes: 20
