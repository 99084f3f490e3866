"""A larger network, patch and batch, where the device and the budget can pay for them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from medisent.data.planning.choices import Choice, Choices
from medisent.data.planning.choices.geometry import patch_size
from medisent.data.planning.survey import Facts

#: How many minutes of a CPU each of a device's is taken to be worth. These are cautious guesses.
SPEED = {"cuda": 20, "mps": 4}
#: In minutes of a CPU: from here on, the network is twice as wide.
WIDER_FROM = 100


class Machine(NamedTuple):
    """The kind of device, `training.minutes`, and what tells the device's memory in GB."""

    kind: str
    minutes: float
    memory_gb: Callable[[], float]


class Size(NamedTuple):
    """What a GPU trains, from so many minutes of a CPU's work and with so much memory.

    Attributes:
        sides: Of a patch, by the number of spatial axes, and `batches` likewise.
    """

    minutes: float
    memory_gb: float
    widths: list[int]
    sides: dict[int, int]
    batches: dict[int, int]
    full_resolution: bool


#: The first is about nnU-Net's.
SIZES = (
    Size(2400, 22, [32, 64, 128, 256, 320, 320], {2: 320, 3: 128}, {2: 16, 3: 2}, True),
    Size(400, 7, [32, 64, 128, 256, 320], {2: 192, 3: 80}, {2: 16, 3: 2}, False),
)


def choose_growth(
    facts: Sequence[Facts], spacing_mm: Sequence[float], widths: Sequence[int], machine: Machine
) -> Choices:
    """Return the choices that take the place of those for a few minutes on a CPU."""
    work, dims = machine.minutes * SPEED.get(machine.kind, 1), len(spacing_mm)
    paid = f"{machine.minutes:g} minutes on {machine.kind}"
    for size in SIZES if machine.kind in SPEED else ():
        if work >= size.minutes and (memory_gb := machine.memory_gb()) >= size.memory_gb:
            reason = f"{paid} with {memory_gb:.0f} GB pay for it"
            extents = [np.multiply(scan.shape, scan.spacing_mm) for scan in facts]
            shape = np.median(extents, axis=0)[:dims] / spacing_mm
            patch = patch_size(shape, spacing_mm, size.sides[dims])
            levels = max(int(np.log2(max(patch))) - 2 + size.full_resolution, len(widths))
            grown = {
                "data.patch_size": patch,
                "model.widths": size.widths[:levels],
                "model.deep_supervision": levels > 4,
                "training.batch_size": size.batches[dims],
            }
            grown |= {"model.stem_stride": 1} if size.full_resolution else {}
            grown |= {"model.window": patch} if dims == 3 else {}
            return {name: Choice(value, reason) for name, value in grown.items()}
    if work >= WIDER_FROM:
        return {"model.widths": Choice([min(2 * n, 128) for n in widths], f"{paid} pay for it")}
    return {}
