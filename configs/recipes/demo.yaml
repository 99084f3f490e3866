# The phantom of `medisent demo`.
data:
  patch_size: [80, 80]
training:
  minutes: 2
