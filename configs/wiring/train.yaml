recipe: null
resume: false
session:
  _target_: medisent.wiring.training_session
  bundle: "@bundle"
  sections: {model: "@model", data: "@data", training: "@training"}
  recipe: "@recipe"
  manifest: "@manifest"
  dataset_dir: "@dataset_dir"
  output_dir: "@output_dir"
  resume: "@resume"
  overwrite: "@overwrite"
  device: "@device"
train:
  dataset: $@session and @session.patches
  inferer: $@session and @session.settings.model.inferer()
  handlers: []
  trainer:
    _target_: medisent.wiring.trainer
    session: "@session"
    dataset: "@train::dataset"
    max_epochs: 1000000  # of 100 steps; the budget in `training` ends the run long before
    train_handlers: "@train::handlers"
validate:  # for MONAI's federated client
  evaluator:
    _target_: medisent.wiring.validator
    bundle: "@bundle"
    sections: {model: "@model", data: "@data", training: "@training"}
    recipe: "@recipe"
    manifest: "@manifest"
    dataset_dir: "@dataset_dir"
    output_dir: "@output_dir"
    device: "@device"
run: ["$wiring.train(@session, @train::trainer, @manifest, @output_dir)"]
