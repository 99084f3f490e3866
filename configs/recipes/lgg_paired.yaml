# Glioma on FLAIR, each scan with its own mask.
model:
  faint: 0.02  # a glioma fades out, and its faint rim would still be found
data:
  patch_size: [80, 80]
  rotation_degrees: 20
  elastic: 0.5
training:
  minutes: 10
