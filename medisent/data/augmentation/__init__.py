"""The entries of a bundle's `train::augmentation`. Each works on a whole batch, on its device."""

from medisent.data.augmentation.pipeline import Augmentation
from medisent.data.augmentation.styles import (
    RandBigAug,
    RandCurve,
    RandDCT,
    RandFourier,
    RandGain,
    RandGamma,
    RandGIN,
    RandNoise,
    RandStain,
)
from medisent.data.augmentation.warps import RandWarp

__all__ = [
    "Augmentation",
    "RandBigAug",
    "RandCurve",
    "RandDCT",
    "RandFourier",
    "RandGIN",
    "RandGain",
    "RandGamma",
    "RandNoise",
    "RandStain",
    "RandWarp",
]
