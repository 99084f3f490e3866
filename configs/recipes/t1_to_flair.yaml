# Registering T1 to FLAIR of the brain, slice by slice.
data:
  source: t1
  target: flair
  patch_size: [96, 96]
training:
  minutes: 10
