modality: null
series: null
dicom_seg: false
phases: null
report: true
dataset:
  _target_: Dataset
  data: $wiring.scans(@data, @manifest, @dataset_dir, @split, @series, @output_dir, @modality)
  transform: "@preprocessing"
evaluator:
  _target_: medisent.wiring.MaskWriter
  segmenter: "@segmenter"
  dataset: "@dataset"
  output_dir: "@output_dir"
  dicom_seg: "@dicom_seg"
  phases: "@phases"
  report: "@report"
  overwrite: "@overwrite"
