# Registering PET to CT of soft-tissue sarcoma, slice by slice.
model:
  warp_voxels: 2
data:
  source: pet
  target: ct
  patch_size: [48, 48]
  percentiles: [0.5, 95]  # or a tumour's uptake leaves all other tissue black
training:
  minutes: 3
