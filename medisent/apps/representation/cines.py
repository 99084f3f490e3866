"""A trained `sequential_vae` run: its codes, swapped beats, and what linear probes find."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from medisent.apps.representation.model import RepresentationModel
from medisent.apps.representation.report import strips
from medisent.apps.representation.settings import FEWEST_FRAMES
from medisent.data.grid import intensity_scale
from medisent.data.loading import RowReader
from medisent.data.views import ScanViews
from medisent.engine.ranks import ALONE
from medisent.errors import ImageError, ManifestError
from medisent.evaluation.findings import Findings
from medisent.evaluation.patches import middle_slices
from medisent.inference.batch import for_each, refuse_if_all_failed
from medisent.inference.inputs import Input, thinned
from medisent.inference.transforms import Scan
from medisent.io.volume import Volume, synthetic_like
from medisent.metrics.similarity import psnr
from medisent.reports.page import Block

#: The most cines that are probed, and the parts of the cycle that a probe tells apart.
MOST_SCANS, PHASES = 60, 4
TEXT = (
    "The accuracy of a linear probe of each code. That of the subject is tested on other quarters "
    "of the cycle than it learnt from, and that of the quarter on other subjects. The static code "
    "is taken from each frame alone, since a cine's mean could not tell the phase."
)


class SequentialModel(RepresentationModel):
    """A `sequential_vae` run."""

    DOES = "swap beats"
    ASSESSMENT = "medisent.apps.representation.cines:assess"

    def codes_of(self, frames: Sequence[ScanViews]) -> np.ndarray:
        """Return a row for each slice of each frame. A slice's frames share their static code."""
        with torch.inference_mode():
            codes = [self.network(cycle).cpu() for cycle in self.cycles(frames)]
        return torch.stack(codes, 1).flatten(0, 1).numpy()

    def cycles(self, frames: Sequence[ScanViews]) -> Tensor:
        """Return `(slices, frames, C, *size)`."""
        if len(frames) < FEWEST_FRAMES:
            raise ImageError(
                f"This run takes whole cines of at least {FEWEST_FRAMES} frames, but was given "
                f"{len(frames)}. Give the 4D scan, and leave a manifest's `frame` column empty."
            )
        return torch.stack([frame.images for frame in frames], 1).to(self.device)

    def swap_beat(self, scan: Scan, beat: Scan) -> Volume:
        """Return the heart of `scan` with the motion and frames of `beat`, marked as synthetic.

        Each slice takes the beat of the other's slice at the same share of the stack. Beyond the
        run's views, the result is blank.
        """
        volume = self.checked(self.channels_of(scan, None))[0]
        heart, donor = (self.views(cine, None, None) for cine in (volume, beat))
        static, dynamic = (
            self.codes_of(frames).reshape(len(frames), -1, len(self.outputs))
            for frames in (heart, donor)
        )
        places = (np.arange(static.shape[1]) + 0.5) * dynamic.shape[1] / static.shape[1]
        codes = self.swapped(static, dynamic[:, places.astype(int)])
        made = [heart[0].pasted(torch.from_numpy(self.decode(frame))[:, 0]) for frame in codes]
        zero, unit = intensity_scale(volume.at(0).array, self.settings.data)
        array = np.stack(made, -1) * unit + zero
        return synthetic_like(replace(volume, array=array), array)

    def swapped(self, static: np.ndarray, dynamic: np.ndarray) -> np.ndarray:
        """Return the second codes `(frames, ..., Z)`, with the static part of the first."""
        is_static = [name.startswith("static") for name in self.outputs]
        return np.where(is_static, static[0], dynamic)


def probe(codes: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> float:
    """Return a linear classifier's accuracy on groups that it has not seen."""
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    folds = GroupKFold(min(len(set(groups)), 4))
    return float(cross_val_score(classifier, codes, classes, groups=groups, cv=folds).mean())


def assess(model: SequentialModel, inputs: Sequence[Input], *_: Any) -> Findings:
    """Probe the codes of each cine's middle slice."""
    reader, inputs = RowReader(), thinned(inputs, MOST_SCANS)
    network: Any = model.network

    @torch.inference_mode()
    def work(scan: Input) -> tuple[pd.DataFrame, Tensor, np.ndarray]:
        cycles = model.cycles(model.views_of(scan, reader))
        codes = network(frames := cycles[len(cycles) // 2])
        table = pd.DataFrame(
            torch.cat(network.each_frame(frames), 1).cpu().numpy(), None, model.outputs
        )
        about = {"case": scan.row.case, "subject": scan.row.subject, "frame": range(len(frames))}
        about["quarter"] = table.index * PHASES // len(frames)
        about["psnr"] = psnr(network.decode(codes), frames).cpu().numpy()
        table = pd.concat([pd.DataFrame(about), table], axis=1)
        return table, frames.cpu(), codes.cpu().numpy()

    results, failures = for_each(inputs, work, "Reading cines", ALONE)
    refuse_if_all_failed(failures, len(inputs))
    tables, cines, codes = zip(*results.values(), strict=True)
    scores = pd.concat(tables, ignore_index=True)
    people = {scan.row.case: str(scan.row.person) for scan in inputs}
    subjects, quarters = scores["case"].map(people).to_numpy(), scores["quarter"].to_numpy()
    if len(set(subjects)) < 2:
        raise ManifestError("The probes need the cines of two subjects or more. Add rows.")
    summary = pd.DataFrame(
        {
            "code": name,
            "subject": probe(code := scores.filter(like=name).to_numpy(), subjects, quarters),
            "subject_chance": pd.Series(subjects).value_counts(normalize=True).max(),
            "phase": probe(code, quarters, subjects),
            "phase_chance": pd.Series(quarters).value_counts(normalize=True).max(),
        }
        for name in ("static", "dynamic")
    )
    shown = {"first": cines[0], "second": cines[-1]}
    for name, pair in (("1 as 2 beats", (0, -1)), ("2 as 1 beats", (-1, 0))):
        shown[name] = torch.from_numpy(model.decode(model.swapped(*(codes[n] for n in pair))))
    rows = {
        name: middle_slices(frames[np.arange(9) * len(frames) // 9])[:, 0]
        for name, frames in shown.items()
    }
    text = "Two real cines, and each one's static code with the other's dynamic codes."
    blocks = [Block("Swapped beats", text, strips(rows, rows["first"]))]
    headline = {"cines": len(tables), "PSNR": float(scores["psnr"].mean())}
    return Findings(scores, summary, failures, TEXT, blocks, headline, {"walks": rows})
