"""The cached scans, kept on a GPU if they fit, so that the CPU has no patches to cut."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medisent.data.cache import Case
from medisent.data.transfer import send

#: Any GPU has room for so many bytes. More may take this share of what is free.
ALWAYS_FITS, SHARE = 2**29, 0.2


class ResidentScans:
    """Holds all labelled 3D scans on the GPU if they fit, and otherwise none."""

    def __init__(self, cases: Sequence[Case], device: torch.device) -> None:
        cases = [case for case in cases if case.frames == 1 and any(case.annotated)]
        size = sum(2 * (case.shape[0] + 1) * math.prod(case.shape[1:]) for case in cases)
        self.scans = {
            case.stem: [
                send(torch.from_numpy(np.array(array, order="C")), device)
                for array in (case.image(), case.label())
            ]
            for case in cases * _fits(size, device)
        }

    def __contains__(self, case: Case) -> bool:
        return case.stem in self.scans

    def crop(self, case: Case, centre: Sequence[int], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return a crop of a case's image and of its label, cut on the GPU."""
        padding: list[int] = []  # which crops where it is negative
        for middle, width, length in zip(centre, size, case.shape[1:], strict=False):
            start = middle - width // 2
            padding = [-start, start + width - length, *padding]
        image, label = (
            functional.pad(array[..., centre[2]] if len(size) == 2 else array, padding)
            for array in self.scans[case.stem]
        )
        return image, label


def _fits(size: int, device: torch.device) -> bool:
    if device.type == "cpu" or size <= ALWAYS_FITS:
        return device.type != "cpu"
    return device.type == "cuda" and size <= SHARE * torch.cuda.mem_get_info(device)[0]
