"""The command that classifies scans."""

from medisent.inference.commands import AnyModality, BatchOptions, Run, batch_command


@batch_command
def classify(batch: BatchOptions, model: Run, modality: AnyModality = None) -> None:
    """Write the class of each scan and of each of its slices, with a midnet run."""
    batch.write(batch.load(model, "classify"), modality)


COMMANDS = [classify]
