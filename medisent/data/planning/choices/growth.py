"""A finer and larger network, patch and batch, where the device and the budget allow them.

Work is counted in core-minutes: minutes of one CPU core that computes in float32.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from medisent.data.planning.choices import Choice, Choices
from medisent.data.planning.choices.geometry import BULKY, USUAL, Sizes, four_levels, patch_size
from medisent.data.planning.survey import Facts
from medisent.data.settings import DataSettings

#: The core-minutes in a minute of each kind of GPU. These are cautious guesses.
GPU_SPEED = {"cuda": 35, "mps": 7}
#: A CPU's speed rises with this power of its threads, and by this factor with native bfloat16.
THREAD_POWER, BFLOAT16_SPEED = 0.75, 3.0
#: Full resolution overtakes half resolution after about 1,500 steps, which take so many
#: core-minutes with the usual 2D patch. From `WIDER_FROM` on, the network is also twice as wide.
FULL_RESOLUTION_FROM, WIDER_FROM = 8, 175
#: From so many core-minutes, a 2D network of three levels gains more from size than from steps.
DEEPER_FROM = 15
#: From so many core-minutes, 3D patches of this side overtake slices for thin, scattered classes.
VOLUMES_FROM, VOLUME_SIDE = 15, 37
#: From so many core-minutes, the weights' moving average has this decay. In a shorter run, so long
#: an average lags the weights, which are still improving.
LONG_AVERAGE_FROM, LONG_AVERAGE = 45, 0.997


class Machine(NamedTuple):
    """The device that a run trains on, and the run's budget in minutes.

    Attributes:
        kind: `cpu`, `cuda` or `mps`.
        minutes: `training.minutes`.
        memory_gb: Returns a GPU's memory.
        threads: The CPU's threads.
        bfloat16: Whether the CPU trains in bfloat16, and has it natively.
    """

    kind: str
    minutes: float
    memory_gb: Callable[[], float]
    threads: int = 1
    bfloat16: bool = False

    @property
    def core_minutes(self) -> float:
        """The work of the whole budget. It is not timed, so that a plan can be repeated."""
        of_cpu = self.threads**THREAD_POWER * (BFLOAT16_SPEED if self.bfloat16 else 1)
        return self.minutes * GPU_SPEED.get(self.kind, of_cpu)

    def __str__(self) -> str:
        cpu = f"{self.threads} CPU thread{'s' * (self.threads > 1)}{' in bfloat16' * self.bfloat16}"
        return f"{self.minutes:g} minutes on {cpu if self.kind == 'cpu' else self.kind}"


class Size(NamedTuple):
    """The sizes that a GPU trains at full resolution, given at least this work and memory.

    Attributes:
        sides: Of a patch, by the number of spatial axes, and `batches` likewise.
    """

    core_minutes: float
    memory_gb: float
    widths: list[int]
    sides: dict[int, int]
    batches: dict[int, int]


#: The first is about nnU-Net's.
SIZES = (
    Size(4200, 22, [32, 64, 128, 256, 320, 320], {2: 320, 3: 128}, {2: 16, 3: 2}),
    Size(700, 7, [32, 64, 128, 256, 320], {2: 192, 3: 80}, {2: 16, 3: 2}),
)


def choose_growth(
    facts: Sequence[Facts],
    data: DataSettings,
    widths: list[int],
    machine: Machine,
    *,
    may_refine: bool,
) -> Choices:
    """Return the larger sizes that replace the plan for a few minutes on one core.

    Args:
        facts: Of the training scans.
        data: The planned `data` section.
        widths: The planned widths.
        machine: The device and the budget.
        may_refine: Whether the plan has half resolution, and may change that.
    """
    spacing_mm, work = data.spacing_mm or (), machine.core_minutes
    dims, grown = len(spacing_mm), dict[str, object]()
    for size in SIZES if machine.kind in GPU_SPEED else ():
        if work >= size.core_minutes and (memory_gb := machine.memory_gb()) >= size.memory_gb:
            patch = patch_size(facts, spacing_mm, size.sides[dims])
            levels = max(int(np.log2(max(patch))) - 1, len(widths))
            grown = {
                "data.patch_size": patch,
                "model.stem_stride": 1,
                "model.widths": size.widths[:levels],
                "model.deep_supervision": levels > 4,
                "training.batch_size": size.batches[dims],
            }
            grown |= {"model.window": patch} if dims == 3 else {}
            reason = f"{machine} with {memory_gb:.0f} GB are enough for a GPU's sizes"
            return {name: Choice(value, reason) for name, value in grown.items()}
    choices: Choices = {}
    if may_refine and _pays_for_full_resolution(facts, data, work):
        choices["model.stem_stride"] = Choice(1, f"{machine} are enough for full resolution")
        if dims == 2:
            widths = [*widths, widths[-1]]
            choices["model.widths"] = Choice(
                widths, "a further level keeps the receptive field as large as at half resolution"
            )
    is_small = dims == 2 and len(widths) == 3  # the plan for thin structures alone
    if is_small and work >= DEEPER_FROM:
        reason = f"{machine} are enough for a wider network, with a further level"
        choices["model.widths"] = Choice([32, 64, 128, 128], reason)
    elif work >= WIDER_FROM:
        wider = [min(2 * width, 128) for width in widths]
        choices["model.widths"] = Choice(wider, f"{machine} are enough for a wider network")
    return choices


def choose_volumes(facts: Sequence[Facts], data: DataSettings, machine: Machine) -> Choices:
    """Return the 3D sizes for thin, scattered classes, which a short budget learns in slices."""
    patch = patch_size(facts, data.spacing_mm or (), VOLUME_SIDE)
    return {
        "model.spatial_dims": Choice(3, f"voxels are nearly cubic, and {machine} suffice for 3D"),
        "data.patch_size": Choice(patch, "large enough to show where the classes lie"),
        "model.widths": four_levels(),
    }


def choose_averaging(machine: Machine) -> Choices:
    """Return a longer moving average of the weights, if the budget allows one."""
    if machine.core_minutes < LONG_AVERAGE_FROM:
        return {}
    reason = f"{machine} are enough to average the weights over more steps"
    return {"training.averaging": Choice(LONG_AVERAGE, reason)}


def _pays_for_full_resolution(facts: Sequence[Facts], data: DataSettings, work: float) -> bool:
    """Return whether the budget allows full resolution, and a class is thin enough to gain."""
    sizes, patch, spacing_mm = Sizes.of(facts), data.patch_size or (), data.spacing_mm or [1]
    if not sizes or sizes.thickness[sizes.thinnest] / spacing_mm[0] >= BULKY:
        return False
    cost = math.prod(patch) / USUAL[2] ** 2 / (1 if len(patch) == 2 else 4)  # 3D batches are small
    return work >= FULL_RESOLUTION_FROM * cost
