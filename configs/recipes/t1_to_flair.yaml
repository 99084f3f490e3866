# Registering T1 to FLAIR of the brain, slice by slice.
model:
  warp_voxels: 2  # little is left after the start that needs no training
  translator_share: 0.25
data:
  source: t1
  target: flair
  patch_size: [96, 96]
training:
  minutes: 5
