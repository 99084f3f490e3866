# Glioma on FLAIR, with other subjects' masks. A patch must hold the whole head, since only its
# slice is known to have a lesion.
model:
  paired: false
data:
  validation: 0
  patch_size: [96, 112]
  rotation_degrees: 15
  zoom: 1.1
training:
  minutes: 10
