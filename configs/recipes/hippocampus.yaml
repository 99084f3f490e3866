# Small, near-isotropic volumes in 3D.
model:
  spatial_dims: 3
training:
  minutes: 10
