do: null
given: null
evaluator:
  _target_: medisent.wiring.CounterfactualWriter
  segmenter: "@segmenter"
  dataset: "@dataset"
  output_dir: "@output_dir"
  overwrite: "@overwrite"
  do: "@do"
  given: "@given"
