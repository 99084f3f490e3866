"""Re-estimating a run's batch norms on a new site's scans. No label is read."""

import copy
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.model import Segmenter
from medisent.data.cache import class_points
from medisent.data.cutting import cut
from medisent.data.loading import RowReader, at_row
from medisent.engine.weights import copy_weights, save_tensors, weights_sha256
from medisent.errors import ImageError, OutputError, RunError
from medisent.inference.inputs import Input
from medisent.io.atomic import refuse_existing, write_bytes, write_json, write_text
from medisent.networks.adaptation import batch_norms, reestimate_norms
from medisent.progress import track
from medisent.runs import folder as runs

logger = logging.getLogger(__name__)

MAX_SCANS = 48
#: Patches from each scan, and in each batch, by the number of spatial axes.
PER_SCAN, BATCH = {2: 12, 3: 2}, {2: 32, 3: 4}


def with_reestimated_norms(model: Segmenter, inputs: Sequence[Input]) -> Segmenter:
    """Return a copy of the model whose batch norms have the statistics of the given scans."""
    if not batch_norms(model.network):
        raise RunError(
            f"This run's model.norm is {model.options.norm}, which keeps no statistics to "
            "re-estimate. Use the run as it is, or train one with `batch`."
        )
    if not (inputs := sorted((i for i in inputs if not i.problem), key=lambda i: i.row.case)):
        raise ImageError("No scan was found to adapt to. `medisent check` says why.")
    reader, random = RowReader(), np.random.default_rng(0)
    chosen = inputs[:: -(-len(inputs) // MAX_SCANS)]
    patches = torch.cat(
        [_patches(model, scan, reader, random) for scan in track(chosen, "Adapting")]
    )
    shuffled = patches[random.permutation(len(patches))]
    batches = shuffled.tensor_split(max(len(patches) // BATCH[patches.ndim - 2], 1))
    adapted = copy.copy(model)
    adapted.network = reestimate_norms(model.network, (b.to(model.device) for b in batches))
    digest = weights_sha256(copy_weights(adapted.network))
    adapted.fingerprint = model.fingerprint + digest
    adapted.review = type(model.review)(model.review.folder, digest)
    return adapted


@torch.no_grad()
def _patches(
    model: Segmenter, scan: Input, reader: RowReader, random: np.random.Generator
) -> Tensor:
    """Cut patches placed as in training, so that batch statistics match the training view."""
    with at_row(scan.row):
        image = model.prepare([volume.at(0) for volume in scan.read(reader)])["image"]
    windows, data = model.options.windows(flips=False), model.settings.data
    mask = windows(image[None], model.network)[0].max(0)[1].cpu().numpy()
    points, size, patches = class_points(mask), data.patch_size or (), []
    for _ in range(PER_SCAN[len(size)]):
        on_structure = points and random.random() < data.foreground
        centre = random.choice(points) if on_structure else random.integers(mask.shape)
        halves = np.minimum([*size, 1][:3], mask.shape) // 2
        centre = np.clip(centre, halves, np.subtract(mask.shape, halves).clip(max=mask.shape) - 1)
        patches.append(torch.from_numpy(cut(image.numpy(), centre.tolist(), size)))
    return torch.stack(patches)


def adapt_run(
    run: Path, model: Segmenter, inputs: Sequence[Input], output: Path, *, overwrite: bool
) -> None:
    """Write a copy of the run, with no training state, whose batch norms fit the scans."""
    if output.resolve() == run.resolve() or (output / "state").exists():
        raise OutputError(f"{output} holds a trained run. Give another folder for the adapted one.")
    refuse_existing(output / runs.WEIGHTS, output / "configs", overwrite=overwrite)
    weights = copy_weights(with_reestimated_norms(model, inputs).network)
    (output / runs.WEIGHTS).unlink(missing_ok=True)
    shutil.rmtree(output / "configs", ignore_errors=True)
    for path in [*(run / "configs").iterdir(), *run.glob("LICENSE")]:
        write_bytes(output / path.relative_to(run), path.read_bytes())
    if (card := run / "docs/README.md").exists():
        note = f"\nIts batch norms were then re-estimated on {len(inputs)} scans of another site.\n"
        write_text(output / "docs/README.md", card.read_text("utf-8") + note)
    before = runs.read_provenance(run)
    adapted = {"scans": len(inputs), "from_weights_sha256": before.get("weights_sha256")}
    changes = {"adapted": adapted, "weights_sha256": [weights_sha256(weights)]}
    write_json(output / "provenance.json", before | changes)
    save_tensors(output / runs.WEIGHTS, weights)
    logger.info(
        "Wrote %s. Report this run's scores on this site as adaptation, not as generalisation.",
        output,
    )
