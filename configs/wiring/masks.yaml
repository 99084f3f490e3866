# What a bundle that makes masks has of its own: parts, ids of prediction.yaml, and its writer's options.
parts:
  loss: {_target_: medisent.losses.DiceCELoss}
  validate::key_metric:
    val_mean_dice: {_target_: medisent.engine.validator.Score, name: dice}
prediction:
  postprocessing:
    _target_: Compose
    map_items: false
    transforms:
      - _target_: medisent.inference.transforms.ToMaskd
        classes: "@data::classes"
        largest_component: "@model::largest_component"
        each_class: "@model::each_class"
        organs: "@model::organs"
options: {dicom_seg: false, rtstruct: false, seg_nrrd: false, phases: null, report: true, probabilities: false}
