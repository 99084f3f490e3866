"""The range of styles that a cardiac SDNet was trained on, kept beside its weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from medisent.apps.cardiac.appearance import FEWEST_SCANS, MOST_SCANS, StyleRange, heart_style
from medisent.data.cache import Case
from medisent.data.settings import DataSettings
from medisent.engine.weights import copy_weights, weights_sha256
from medisent.networks.sdnet import SDNet
from medisent.progress import track
from medisent.runs import folder as runs


def write_style_range(
    folder: Path, network: nn.Module, data: DataSettings, labelled: Sequence[Case]
) -> None:
    """Write the file, if the network has a style code and there are enough labelled scans."""
    cases = [case for case in labelled if len(case.points)]
    if not isinstance(network, SDNet) or len(cases) < FEWEST_SCANS:
        return
    styles = [
        heart_style(network, case.image(), case.label() > 0, data.patch_size or ())
        for case in track(cases[:: -(-len(cases) // MOST_SCANS)], "Reading styles")
    ]
    content = StyleRange.of(np.stack(styles))._asdict()
    runs.write_fitted(folder / runs.STYLES, content, weights_sha256(copy_weights(network)))
