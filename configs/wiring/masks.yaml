# How a bundle that makes masks finds its scans, and the options of its writer.
modality: null
series: null
dataset:
  _target_: Dataset
  data: $wiring.scans(@data, @manifest, @dataset_dir, @split, @series, @output_dir, @modality, @model)
  transform: "@preprocessing"
options:
  dicom_seg: false
  rtstruct: false
  seg_nrrd: false
  phases: null
  report: true
  probabilities: false
