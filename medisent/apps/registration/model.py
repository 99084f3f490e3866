"""A trained `registration` run, ready to align pairs of scans."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from medisent.apps.registration.learnt import learnt_code
from medisent.apps.registration.result import Registration, load_pair
from medisent.apps.registration.scan import without_padding
from medisent.apps.registration.settings import RegistrationSettings
from medisent.apps.registration.solver import DISTINCT, judged, solve
from medisent.apps.translation.model import TranslationModel
from medisent.data.grid import resize
from medisent.data.manifests.manifest import Row
from medisent.inference.inputs import Input, inputs_of_pairs
from medisent.inference.transforms import Scan
from medisent.io.resample import resample
from medisent.io.volume import Volume
from medisent.networks.matcher import RegistrationNetwork
from medisent.networks.munit import SOURCE, TARGET

logger = logging.getLogger(__name__)


class RegistrationModel(TranslationModel):
    """A model whose content code guides the stages, or whose network gives a field itself."""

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

        By default the stages of `medisent.register` match the run's content code beside MIND. With
        another `model.start`, the network predicts the deformation. Check the result's `flags`.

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
            field = model.predict([moving, fixed])
            return Registration.of(moving, fixed, judged(moving, fixed, field, self.device))
        if options.start == "deformable":
            unused = [name for name in ("inferer", "postprocessing") if name in self.edits]
            for name in unused + ["model.refine_steps"] * bool(options.refine_steps):
                logger.warning(
                    "The run's %s has no effect, since model.start=deformable takes no field from "
                    "the network. To use it, set model.start to affine, rigid or headers.",
                    name,
                )
            codes = model.content_code(moving, SOURCE), model.content_code(fixed, TARGET)
            return Registration.of(
                moving, fixed, solve(moving, fixed, "deformable", self.device, codes)
            )
        found = solve(moving, fixed, options.start, self.device)
        if found.distinctness < DISTINCT:
            return Registration.of(moving, fixed, found)
        aligned = resample(
            moving, fixed.array.shape, fixed.affine, found.displacement_mm, outside=np.nan
        )
        # Both end where the moving scan does, or its edge would be matched to some tissue's.
        pair = (np.where(np.isnan(aligned), np.nanmin(a), a) for a in (aligned, fixed.array))
        second = model.predict([replace(fixed, array=array) for array in pair])
        field, stages = (
            _composed(found.displacement_mm, second, fixed),
            found.stages | {"deformable": True},
        )
        return Registration.of(moving, fixed, found._replace(displacement_mm=field, stages=stages))

    @torch.inference_mode()
    def content_code(self, scan: Volume, side: int) -> Tensor:
        """Return the features that the run matches, `(C, x, y, z)`, on a scan's oriented grid."""
        network = self.network
        assert isinstance(network, RegistrationNetwork)
        item = self.prepare([scan, scan])  # the config's preprocessing takes a pair
        image, orientation = item["image"][side], item["grid"].orientation
        known = torch.from_numpy(without_padding(orientation.apply(scan.array))).float()
        code = learnt_code(network, image.to(self.device), resize(known, image.shape) > 0.5, side)
        return torch.stack([resize(channel, orientation.shape) for channel in code])


def _composed(first: np.ndarray, second: np.ndarray, fixed: Volume) -> np.ndarray:
    """Return the field of warping by `first`, and then warping the result by `second`."""
    parts = (Volume(part, fixed.affine) for part in np.moveaxis(first, -1, 0))
    grid = fixed.array.shape, fixed.affine
    moved = np.stack([resample(part, *grid, second, outside=np.nan) for part in parts], -1)
    return second + np.where(np.isnan(moved), first, moved)
