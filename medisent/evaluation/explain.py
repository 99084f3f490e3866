"""Measuring and drawing how well a trained model's codes are disentangled."""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from medisent.data.manifests.manifest import Manifests, Row, missing_files, read_manifest, refuse
from medisent.errors import ManifestError, RunError
from medisent.evaluation.patches import sample_patches
from medisent.inference.inputs import Input, inputs_of_rows
from medisent.inference.loading import loaded
from medisent.inference.model import Model
from medisent.io.atomic import refuse_existing, write_json
from medisent.io.volume import PathLike

logger = logging.getLogger(__name__)

OUTPUTS = ("disentanglement.json", "report.html")
DIRECTIONS = "medisent.apps.representation.walks:find_directions"
FEW_PATCHES = 20
FEW_PATCHES_NOTICE = (
    "The scores come from only %d patches, so dependence and information over bias are mostly "
    "noise. Add scans to the manifest."
)


class Explanation(NamedTuple):
    """The measures, as in `disentanglement.json`, and the slices that the report draws."""

    scores: dict[str, Any]
    pictures: Any


def explain(
    run: PathLike | Model,
    manifest: Manifests,
    output_dir: PathLike | None = None,
    *,
    split: str | None = None,
    directions: bool = False,
    classifier: PathLike | Model | None = None,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    trust: bool = False,
) -> Explanation:
    """Measure the disentanglement of an `sdnet` run, a translator or a vector code.

    Args:
        run: A run's folder, or a loaded model.
        manifest: A path or a `DataFrame`, or a list of them.
        output_dir: Where to write `disentanglement.json` and `report.html`, if anywhere.
        split: The rows to measure on, as for `evaluate`. The decoders behind the information over
            bias learn from the other subjects; if there are none, from half of these.
        directions: Whether to find directions in the code or style too. They go into the scores,
            and into `directions.json` and `directions.html`.
        classifier: A `midnet` run. Adds the direction that changes its answer to those.
        dataset_dir: Where the manifest's relative paths start, if not at the manifest.
        device: For the model.
        overwrite: Whether existing outputs may be replaced.
        trust: Whether the run may name any code, as for `load`.
    """
    directions = directions or classifier is not None
    names = OUTPUTS + ("directions.json", "directions.html") * directions
    outputs = [Path(output_dir, name).expanduser() for name in names] if output_dir else []
    refuse_existing(*outputs, overwrite=overwrite)
    model = loaded(run, device, trust=trust)
    if model.members:
        raise RunError(
            "An ensemble has no single anatomy or style to explain. Give one of its runs."
        )
    if model.EXPLANATION is None:
        raise RunError(
            f"A {model.settings.bundle.name} run has no anatomy and style codes like SDNet's. "
            "Give an sdnet, munit or vae run, or score this one with `medisent evaluate`."
        )
    rows = read_manifest(manifest, dataset_dir)
    found = {}
    if directions:
        judge = None if classifier is None else loaded(classifier, device, trust=trust)
        page = outputs[3] if outputs else None
        found["directions"] = pkgutil.resolve_name(DIRECTIONS)(model, rows, split, judge, page)
        if outputs:
            write_json(outputs[2], found["directions"])
    result = pkgutil.resolve_name(model.EXPLANATION)(model, rows, split, outputs[:2])
    return result._replace(scores=result.scores | found)


def explain_patches(
    model: Model,
    rows: Sequence[Row],
    split: str | None,
    outputs: Sequence[Path],
    measure: Callable[..., tuple[dict[str, Any], Any]],
    write_report: Callable[..., None],
) -> Explanation:
    """Explain a content and a style on patches, and write the `outputs`, if there are any.

    `measure` takes the model, patches for decoders to learn from, and other subjects' to test.
    """
    refuse(missing_files(rows))
    fitting, testing = _apart(*(inputs_of_rows(rows, model.channels, s) for s in ("all", split)))
    test = sample_patches(testing, model, "Reading scans to measure")
    fit = sample_patches(fitting, model, "Reading scans to fit decoders")
    if len(test.images) < 4:
        raise ManifestError(
            f"The scans to measure on give only {len(test.images)} patches, and four are needed. "
            "A 3D model takes one patch from each scan. Add scans to the manifest."
        )
    if len(test.images) < FEW_PATCHES:
        logger.warning(FEW_PATCHES_NOTICE, len(test.images))
    scores, pictures = measure(model, fit, test)
    subjects = {scan.row.person for scan in test.inputs}
    scores = {"patches": len(test.images), "subjects": len(subjects)} | scores
    if outputs:
        write_json(outputs[0], scores)
        write_report(outputs[1], scores, pictures)
        logger.info("Measured on %d patches. Report: %s", len(test.images), outputs[1])
    return Explanation(scores, pictures)


def _apart(everything: list[Input], testing: list[Input]) -> tuple[list[Input], list[Input]]:
    everything, testing = (
        [scan for scan in part if not scan.problem] for part in (everything, testing)
    )
    people = dict.fromkeys(scan.row.person for scan in testing)
    if not any(scan.row.person not in people for scan in everything):
        people = dict.fromkeys(list(people)[1::2])
        logger.info(
            "The manifest has no other subjects to fit decoders on, so every second subject is "
            "used for that. The figures and pictures are of the remaining subjects."
        )
    if not people:
        raise ManifestError("Explaining needs at least two subjects. Add rows to the manifest.")
    return (
        [scan for scan in everything if scan.row.person not in people],
        [scan for scan in testing if scan.row.person in people],
    )
