# train.json. An id with ~ gets its entry from parts.yaml, or from the settings.
recipe: null
resume: false
model: ~
data: ~
training: ~
plan:
  _target_: medisent.bundle.Plan
  _desc_: Reads the training scans, and chooses each setting that is null and each value named @plan
  manifest: "@manifest"
  dataset_dir: "@dataset_dir"
  training_data: "@train::dataset::data"
  validation_data: "@validate::dataset::data"
  sections: {model: "@model", data: "@data", training: "@training"}
  recipe: "@recipe"
  bundle_root: "@bundle_root"
  output_dir: "@output_dir"
  resume: "@resume"
  overwrite: "@overwrite"
  device: "@device"
network_def: ~
network: $@network_def.to(@plan.device)
method: ~
loss: ~
optimizer: ~
lr_scheduler: ~
train:
  preprocessing: ~
  augmentation: ~
  dataset: {_target_: Dataset, data: [], transform: "@train::preprocessing"}  # or give a manifest
  dataloader:
    _target_: medisent.bundle.PatchLoader
    plan: "@plan"
    method: "@method"
    dataset: "@train::dataset"
    augmentation: "@train::augmentation"
    batch_size: $@plan.training.batch_size
  inferer: {_target_: SimpleInferer}
  handlers: []
  trainer:
    _target_: medisent.engine.trainer.Trainer
    job: $@plan.job
    method: "@method"
    loss_function: "@loss"
    optimizer: "@optimizer"
    lr_scheduler: "@lr_scheduler"
    train_data_loader: "@train::dataloader"
    validator: "@validate::evaluator"
    max_epochs: 1000000  # of 100 steps; a lower number is the budget
    train_handlers: "@train::handlers"
validate:
  preprocessing: "@train::preprocessing"
  dataset: {_target_: Dataset, data: [], transform: "@validate::preprocessing"}
  dataloader:
    _target_: medisent.bundle.ScanLoader
    plan: "@plan"
    method: "@method"
    dataset: "@validate::dataset"
  key_metric: ~
  handlers: []
  evaluator:
    _target_: medisent.engine.validator.Validator
    method: "@method"
    val_data_loader: "@validate::dataloader"
    key_val_metric: "@validate::key_metric"
    val_handlers: "@validate::handlers"
    device: $@plan.device
initialize: [$bundle.initialize()]
run: ["$bundle.train(@plan, @train::trainer)"]
