"""Taking the lesions out of many scans, or painting one in, into a folder with a report."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from medisent.data.loading import RowReader
from medisent.engine.ranks import ALONE, Ranks
from medisent.io.atomic import make_folder, refuse_existing
from medisent.reports.synthesis import SynthesisView, synthesis_view, write_synthesis_report
from medisent.tasks.healer import Healer
from medisent.tasks.inputs import Input, files_of, refuse_replacing
from medisent.tasks.outcome import Failures, for_each, refuse_if_all_failed

logger = logging.getLogger(__name__)

PARTS = ("healthy", "lesion", "difference")
#: The most scans that a report shows.
SHOWN = 8


def heal_all(
    model: Healer,
    inputs: Sequence[Input],
    output_dir: Path,
    *,
    overwrite: bool,
    ranks: Ranks = ALONE,
) -> Failures:
    """Write `<case>_healthy.nii.gz`, `_lesion` and `_difference` for each scan, and a report."""
    paths = {
        own.row.case: [output_dir / f"{own.row.case}_{part}.nii.gz" for part in PARTS]
        for own in inputs
    }
    outputs = [output_dir / "report.html", *(path for own in paths.values() for path in own)]
    with ranks.agreeing():
        refuse_replacing(outputs, files_of(inputs))
        refuse_existing(*outputs, overwrite=overwrite)
        make_folder(output_dir)
    reader, counter = RowReader(), itertools.count()

    def work(own: Input) -> SynthesisView | None:
        (scan,) = own.read(reader)
        result = model.pseudo_healthy(scan)
        made = result.image, result.lesion, result.difference
        for volume, path in zip(made, paths[own.row.case], strict=True):
            volume.save(path, overwrite=overwrite)
        if next(counter) >= SHOWN:
            return None
        healthy, mask = (volume.at(0).array for volume in made[:2])
        return synthesis_view(own.row.case, scan.at(0), healthy, mask)

    views, failures = for_each(inputs, work, "Removing lesions", ranks)
    refuse_if_all_failed(failures, len(inputs))
    count, shown = len(views), list(filter(None, views.values()))[:SHOWN]
    ranks.first(lambda: write_synthesis_report(outputs[0], shown, count, failures))
    logger.info("Wrote %d pseudo-healthy scans, and report.html, to %s.", count, output_dir)
    return failures
