# The M&Ms challenge's split: vendors A and B labelled, C unlabelled and D unseen.
protocol: official
methods: [unet, sdnet, dgnet, vmfnet]
training:
  minutes: 20
