"""`medisent demo`: the whole path from scans to a report, on a phantom."""

import csv
import logging
from pathlib import Path
from typing import Any

import medisent
from medisent.apps.segmentation.model import Segmenter
from medisent.apps.segmentation.sdnet.report import Pictures
from medisent.cli.demo_report import write_demo_report
from medisent.data.phantoms.heart import VENDORS, cine_phantom, write_phantoms
from medisent.io.atomic import refuse_existing

logger = logging.getLogger(__name__)

SUBJECTS_PER_VENDOR = 8


def run_demo(folder: Path, overrides: dict[str, Any], *, device: str, overwrite: bool) -> None:
    """Train SDNet on three vendors' phantoms, segment the fourth's, and write `report.html`."""
    parts = ("report.html", "data", "run", "masks", "evaluation", "explanation")
    report, data, run, masks, scored, explained = (folder / name for name in parts)
    refuse_existing(report, data, run, masks, scored, explained, overwrite=overwrite)
    logger.info("The data are synthetic. Training on vendors A to C takes about two minutes.")
    manifest = write_phantoms(data, subjects=SUBJECTS_PER_VENDOR)
    medisent.train("sdnet", manifest, run, "demo", overrides, device=device, overwrite=overwrite)
    model = medisent.load(run, device).needs(Segmenter)
    model.writer_class()(model, model.find([manifest]), masks, overwrite=overwrite).run()
    evaluation = medisent.evaluate(manifest, masks=masks, output_dir=scored, overwrite=overwrite)
    scores, pictures = medisent.explain(model, manifest, explained, overwrite=overwrite)
    assert isinstance(pictures, Pictures)
    with (run / "history.csv").open(encoding="utf-8") as stream:
        history = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(stream)]
    write_demo_report(
        report,
        {vendor: cine_phantom(0, vendor, 0.0)[0].array[..., 2] for vendor in VENDORS},
        (evaluation.scores, evaluation.summary, evaluation.views),
        (scores, pictures),
        history,
    )
    logger.info("Done. Open %s", report)
