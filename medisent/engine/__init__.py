"""The one trainer, with its optimizers, budget and checkpoints."""
