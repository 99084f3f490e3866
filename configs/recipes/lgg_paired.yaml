# Glioma on FLAIR, each scan with its own mask.
data:
  patch_size: [80, 80]
  rotation_degrees: 20
  elastic: 0.5
training:
  minutes: 10
