"""Classifying or encoding many scans, into tables."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from medisent.data.loading import RowReader
from medisent.engine.ranks import ALONE, Ranks
from medisent.io.atomic import make_folder, refuse_existing
from medisent.io.tables import write_table
from medisent.reports.classification import Evidence, write_classification_report
from medisent.tasks.inputs import Input
from medisent.tasks.outcome import Failures, for_each, refuse_if_all_failed
from medisent.tasks.viewer import Classifier, Coder

logger = logging.getLogger(__name__)

#: The most scans that a report shows.
SHOWN = 12


def view_table(own: Input, slices: Sequence[np.ndarray]) -> pd.DataFrame:
    """Return the columns that say where each view is, given the slices of each frame."""
    first = own.row.frame or 0
    frames = np.arange(first, first + len(slices)).repeat(list(map(len, slices)))
    about = {name: getattr(own.row, name) for name in ("case", "subject", "domain")}
    return pd.DataFrame(about | {"frame": frames, "slice": np.concatenate(slices)})


def _reserve(paths: Sequence[Path], overwrite: bool, ranks: Ranks) -> None:
    with ranks.agreeing():
        refuse_existing(*paths, overwrite=overwrite)
        make_folder(paths[0].parent)


def classify_all(
    model: Classifier,
    inputs: Sequence[Input],
    output_dir: Path,
    *,
    overwrite: bool,
    ranks: Ranks = ALONE,
) -> Failures:
    """Write `scans.csv`, `slices.csv` and `report.html`."""
    paths = [output_dir / name for name in ("scans.csv", "slices.csv", "report.html")]
    _reserve(paths, overwrite, ranks)
    reader, shown = RowReader(), {own.row.case for own in inputs[:SHOWN]}
    columns = [f"p_{name}" for name in model.outputs]

    def work(own: Input) -> tuple[dict[str, Any], pd.DataFrame, Evidence | None]:
        found = model.classified(frames := model.views_of(own, reader))
        table = view_table(own, [frame.slices() for frame in frames])
        scan = table.iloc[0, :3].to_dict() | {"class": found.name}
        scan |= dict(zip(columns, found.probabilities.values(), strict=True))
        table["class"] = np.array(model.outputs)[found.by_slice.argmax(1)]
        table[columns] = found.by_slice.astype(float).round(6)
        images = torch.cat([frame.images for frame in frames])
        return scan, table, evidence(model, own, images, table) if own.row.case in shown else None

    results, failures = for_each(inputs, work, "Classifying", ranks)
    refuse_if_all_failed(failures, len(inputs))

    def write() -> None:
        scans, slices, pictures = zip(*results.values(), strict=True)
        write_table(paths[0], table := pd.DataFrame(scans))
        write_table(paths[1], pd.concat(slices))
        write_classification_report(paths[2], table, list(filter(None, pictures)), failures)

    ranks.first(write)
    logger.info("Classified %d scans. Tables and report.html: %s", len(results), output_dir)
    return failures


@torch.inference_mode()
def evidence(model: Classifier, own: Input, images: torch.Tensor, table: pd.DataFrame) -> Evidence:
    """Return the slice that speaks most for a scan's class, and where in it that is."""
    network: Any = model.network
    chances = table[[f"p_{name}" for name in model.outputs]].to_numpy()
    level = 1 if model.detects else int(chances.mean(0).argmax())
    image = images[best := int(chances[:, level].argmax())]
    maps = network.evidence(network.class_encoder(image[None].to(model.device))).softmax(1)[
        0, level
    ]
    image, maps = (
        own if own.ndim == 2 else own[..., own.shape[2] // 2] for own in (image[0], maps)
    )
    curve = table["slice"].to_numpy(), chances[:, level]
    return Evidence(
        own.row.case, model.outputs[level], image.numpy(), maps.cpu().numpy(), *curve, best
    )


def encode_all(
    model: Coder,
    inputs: Sequence[Input],
    output_dir: Path,
    *,
    overwrite: bool,
    ranks: Ranks = ALONE,
) -> Failures:
    """Write `codes.csv`, with a row for each view."""
    _reserve([path := output_dir / "codes.csv"], overwrite, ranks)
    reader = RowReader()

    def work(own: Input) -> pd.DataFrame:
        frames = model.views_of(own, reader)
        codes = model.apply(torch.cat([frame.images for frame in frames])).numpy()
        found = pd.DataFrame(codes.astype(float).round(6), columns=model.outputs)
        if hasattr(model.network, "direction"):
            found["progression"] = model.progression(codes)
        return pd.concat([view_table(own, [frame.slices() for frame in frames]), found], axis=1)

    results, failures = for_each(inputs, work, "Encoding", ranks)
    refuse_if_all_failed(failures, len(inputs))
    ranks.first(lambda: write_table(path, pd.concat(results.values())))
    logger.info("Encoded %d scans: %s", len(results), path)
    return failures
