"""One run of a study, in a process of its own: `python -m medisent.studies.worker FOLDER`.

It trains from the fold's `train.csv`, which names no held-out scan, and only then opens `test.csv`.
"""

import copy
import itertools
import json
import logging
import os
import sys
import threading
import warnings
from contextlib import chdir
from pathlib import Path
from typing import Any

from medisent.apps.segmentation.adaptation import with_reestimated_norms
from medisent.apps.segmentation.cleaning import Gains, cleanup_gains
from medisent.apps.segmentation.codes import code_scores
from medisent.apps.segmentation.model import Segmenter
from medisent.bundle.launch import train_run
from medisent.data.loading import RowReader
from medisent.data.manifests.classes import ClassValues
from medisent.data.manifests.manifest import Row, read_manifest
from medisent.data.orientation import Orientation
from medisent.engine.ranks import ALONE
from medisent.errors import MedisentError, RunError
from medisent.evaluation.masks import MaskFolder
from medisent.evaluation.predictions import compare
from medisent.evaluation.request import EvaluationRequest, evaluate_model
from medisent.evaluation.scoring import score_masks
from medisent.inference.batch import Failures, for_each, refuse_if_all_failed
from medisent.inference.inputs import Input
from medisent.inference.loading import load
from medisent.inference.transforms import ToMaskd
from medisent.io.atomic import write_json
from medisent.runs import folder as runs
from medisent.studies.schedule import JOB, RESULT, TEST

logger = logging.getLogger("medisent.studies.worker")


def work(folder: Path) -> None:
    """Do the job in a job's folder. From within it, no message in its log has an absolute path."""
    with chdir(folder), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: logger.warning("Warning: %s", message)
        _work(Path())


def _work(folder: Path) -> None:
    job = json.loads((folder / JOB).read_bytes())
    fold, masks, weights = (folder / job[key] for key in ("fold", "masks", "weights"))
    trust = job.get("trust", False)
    if job["trains"]:
        how: dict[str, Any] = {"device": job["device"], "resume": True, "trust": trust}
        train_run(job["bundle"], fold / "train.csv", weights, None, job["values"], **how)
    if not (provenance := runs.read_provenance(weights)).get("finished"):
        raise RunError("The run that `weights_of` names has not finished. Repeat the command.")
    changes = {} if job["trains"] else {"model": job["values"]["model"]}
    model = load(weights, job["device"], overrides=changes, trust=trust)
    if isinstance(model, Segmenter):  # a study may test on another modality on purpose
        options = model.options.model_copy(update={"any_scan": True})
        model.settings = model.settings._replace(model=options)
    rows = read_manifest(fold / "test.csv")
    if isinstance(model, Segmenter):
        result = _score_masks(model, rows, masks, job)
    else:
        others = read_manifest(fold / "train.csv") if job["floor"] else []
        inputs = model.inputs(rows, "all", None)
        request = EvaluationRequest(inputs, others, folder / TEST, overwrite=True)
        found = evaluate_model(model, request)
        result = {name: getattr(found, name).to_csv(index=False) for name in ("scores", "summary")}
        result["failures"] = found.failures
    training = {key: provenance[key] for key in ("steps", "minutes", "subjects")}
    write_json(
        folder / RESULT, {"format_version": runs.FORMAT_VERSION, "training": training} | result
    )


def _score_masks(
    model: Segmenter, rows: list[Row], masks: Path, job: dict[str, Any]
) -> dict[str, Any]:
    inputs = [scan for scan in model.inputs(rows, "all", None) if scan.row.label]
    failures: dict[str, str] = {}
    inputs.sort(key=lambda scan: scan.row.domain)
    for _, group in itertools.groupby(inputs, lambda scan: scan.row.domain):
        scans = list(group)
        adapted = with_reestimated_norms(model, scans) if job["adapt_norm"] else model
        failures |= _write_masks(adapted, scans, masks)
    inputs = [scan for scan in inputs if scan.row.case not in failures]
    request = EvaluationRequest(inputs, tolerance_mm=job["tolerance_mm"])
    scored = score_masks(request, MaskFolder(masks, None, rows).predict)
    return {
        "scores": scored.scores.to_csv(index=False),
        "failures": failures | scored.failures,
        "codes": code_scores(model, inputs) if job["trains"] else {},
        "cleanup": _cleanup_gains(model, inputs) if job.get("cleanup") else [],
    }


def _write_masks(model: Segmenter, scans: list[Input], folder: Path) -> Failures:
    """Write a study's masks as plain files, with no records, copies of scans or pages."""
    reader = RowReader(model.series)

    def write(scan: Input) -> None:
        mask = model.segment(scan.read(reader), modality=scan.row.modality)
        mask.save(folder / f"{scan.row.case}.nii.gz", overwrite=True)

    failures = for_each(scans, write, "Segmenting", ALONE)[1]
    refuse_if_all_failed(failures, len(scans))
    return failures


def _cleanup_gains(model: Segmenter, inputs: list[Input]) -> list[Gains]:
    """Try each step of post-processing on each scan. A target modality's labels choose nothing."""
    raw, reader, gains = copy.copy(model), RowReader(), []
    raw.postprocessing = ToMaskd()
    raw.settings = model.settings._replace(model=model.options.model_copy(update={"flags": False}))
    values: ClassValues = {name: (value,) for name, value in model.classes.items()}
    for scan in inputs:
        if scan.row.modality != model.settings.data.target:
            channels = scan.read(reader)
            mask, (soft,) = raw.segment_softly(channels, modality=scan.row.modality)
            pair = compare(scan.row, channels, reader.label(scan.row), mask, values)
            orientation = Orientation.of(pair.image)
            arrays = pair.prediction, 1 - soft.uncertainty(), pair.reference
            found, confidence, label = map(orientation.apply, arrays)
            classes = {name: value for value, name in enumerate(pair.names, 1)}
            given = found, confidence, label, classes, orientation.spacing_mm
            gains.append(cleanup_gains(*given, each_class=model.options.each_class))
    return gains


def _end_with_parent() -> None:
    """Exit when the parent study is killed, which closes this process's standard input."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(130)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("medisent").setLevel(logging.INFO)
    try:
        work(Path(sys.argv[1]))
    except (MedisentError, OSError) as error:
        sys.exit(f"Error: {' '.join(str(error).split())}")
