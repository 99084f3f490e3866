"""A trained `registration` run, ready to align pairs of scans."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from medisent.apps.registration.direct import find_displacement
from medisent.apps.registration.result import Registration, load_pair
from medisent.apps.registration.settings import RegistrationSettings
from medisent.apps.translation.model import TranslationModel
from medisent.data.manifests.manifest import Row
from medisent.inference.inputs import Input, inputs_of_pairs
from medisent.inference.transforms import Scan
from medisent.io.resample import resample
from medisent.io.volume import Volume
from medisent.networks.munit import SOURCE

#: After a deformable start, the network's errors are as large as what is left to find. So only
#: this share of its field counts, after a Gaussian of this deviation.
TRUSTED, SMOOTHING_MM = 0.5, 10.0


class RegistrationModel(TranslationModel):
    """A model whose network gives a displacement field."""

    DOES = "register"
    WRITER = "medisent.apps.registration.writer:RegistrationWriter"
    EVALUATION = "medisent.apps.registration.evaluation:evaluate"
    USUAL_SIDE = SOURCE

    def inputs(self, rows: Sequence[Row], split: str | None, modality: str | None) -> list[Input]:
        """Return the pairs. `modality` is the moving scans'."""
        moving, fixed = (self.modalities[side] for side in self.direction(modality, None))
        return inputs_of_pairs(rows, moving, fixed, split)

    def register(self, moving: Scan, fixed: Scan, *, modality: str | None = None) -> Registration:
        """Deform one 3D scan to match another. Their grids may differ.

        The network improves on what `model.start` gives, which needs no training.

        Args:
            moving: A path or a volume.
            fixed: A path or a volume.
            modality: The moving scan's, for a model with an encoder for each. By default the
                run's `data.source`.
        """
        model, (moving, fixed) = self.for_modality(modality), load_pair(moving, fixed)
        options = self.settings.model
        assert isinstance(options, RegistrationSettings)
        if options.start == "headers":
            return Registration.of(moving, fixed, model.predict([moving, fixed]))
        grid = fixed.array.shape, fixed.affine
        first = find_displacement(moving, fixed, options.start, self.device)
        aligned = resample(moving, *grid, first, outside=np.nan)
        # Both end where the moving scan does, or its edge would be matched to some tissue's.
        pair = (np.where(np.isnan(aligned), np.nanmin(a), a) for a in (aligned, fixed.array))
        second = model.predict([replace(fixed, array=array) for array in pair])
        if options.start == "deformable":
            sigmas = [*np.divide(SMOOTHING_MM, fixed.spacing_mm), 0]
            second = TRUSTED * ndimage.gaussian_filter(second, sigmas)
        return Registration.of(moving, fixed, _composed(first, second, fixed))


def _composed(first: np.ndarray, second: np.ndarray, fixed: Volume) -> np.ndarray:
    """Return the field of warping by `first`, and then warping the result by `second`."""
    parts = (Volume(part, fixed.affine) for part in np.moveaxis(first, -1, 0))
    grid = fixed.array.shape, fixed.affine
    moved = np.stack([resample(part, *grid, second, outside=np.nan) for part in parts], -1)
    return second + np.where(np.isnan(moved), first, moved)
