"""The list of commands in `medisent --help`, grouped by job."""

from typing import Any

from typer.core import TyperGroup

#: Each group's commands, with the line that describes each. The main job comes first.
GROUPS = {
    "Train, segment, review and compare": {
        "train": "Train a model on labelled scans.",
        "segment": "Write masks, volumes and pages to review.",
        "measure": "Measure masks again, after you have corrected some.",
        "evaluate": "Score a model, or masks, against labels.",
        "compare": "Compare models and masks, paired by subject.",
        "study": "Train and compare methods over folds or held-out sites.",
    },
    "Prepare data": {
        "demo": "Try medisent on a synthetic heart; needs no data.",
        "manifest": "List a folder's scans and labels in a table.",
        "check": "Find the problems of a manifest, or list a folder's scans.",
        "plan": "Print the settings that training would choose, and why.",
        "phantom": "Write a synthetic data set.",
        "bundles": "List the methods and recipes.",
    },
    "Anatomy and style": {
        "explain": "Draw and measure a model's anatomy and style.",
        "mix": "Make a labelled scan from the anatomies of two.",
        "translate": "Render scans in another modality.",
        "harmonise": "Render scans in one site's contrast.",
        "register": "Align one scan with another, of any contrast.",
        "pseudo-healthy": "Render scans without their lesions.",
        "paint-lesion": "Paint a lesion into a healthy scan.",
        "counterfactual": "Render scans with other attributes.",
        "classify": "Classify scans and their slices.",
        "encode": "Write a latent code for each slice.",
        "swap-beat": "Give one cine the heartbeat of another.",
    },
    "Share a model": {
        "adapt": "Adapt a model's batch norms to a new site's scans.",
        "federate": "Train across sites with NVIDIA FLARE.",
        "export": "Export a model as ONNX, TorchScript or a zipped bundle.",
        "upgrade": "Rewrite an older run's configs for MONAI's programs.",
    },
}


class GroupedCommands(TyperGroup):
    """Lists the commands under the headings of `GROUPS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each group as a section of the help."""
        width = max(map(len, self.commands))
        for heading, commands in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), line) for name, line in commands.items()])
