# Small, near-isotropic volumes in 3D, of one scanner.
model:
  spatial_dims: 3
  consistency: 0
data: {zoom: 1.25, elastic: 0, gin: 0, gain: 1.3}
training:
  minutes: 10
