# Three labelled patients of ACDC. No validation label is read, so the last averaged weights count.
data:
  labelled: [patient001, patient041, patient061]
  validation: 0
  spacing_mm: [1.5, 1.5]
  patch_size: [96, 96]
training:
  minutes: 20
