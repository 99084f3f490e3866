"""The `dataloader`s of `train.json`. Each preprocesses its scans once, into a cache on disk."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.data import Dataset

from medisent.catalogue.bundles import PREPROCESSING
from medisent.components import flattened
from medisent.data.augmentation import Augmentation
from medisent.data.augmentation.adapter import PatchTransform
from medisent.data.planning.plan import Plan
from medisent.data.sampler import Sampler
from medisent.engine.method import Method
from medisent.errors import as_one_message, unwrapped
from medisent.io.volume import Volume
from medisent.runs.session import Session


class ScanLoader:
    """The validation loader: preprocesses the dataset's scans, and gives a method their cases."""

    def __init__(self, plan: Session, method: Method, dataset: Dataset) -> None:
        self.session, self.method, self.dataset = plan, method, dataset

    def load(self, cache: Path) -> Any:
        """Preprocess the validation scans into the cache folder, and return their cases."""
        return self.method.validation_cases(self._rows(), cache)

    def _rows(self) -> Plan:
        def preprocess(channels: list[Volume]) -> torch.Tensor:
            try:
                image = self.dataset.transform({"image": channels})["image"]
            except RuntimeError as error:  # MONAI wraps whatever a transform raises
                raise unwrapped(error) from None
            return torch.as_tensor(image).as_subclass(torch.Tensor)

        further = flattened(self.session.settings.parts[PREPROCESSING])[2:]
        key = json.dumps(further) if further else ""
        return self.session.rows()._replace(preprocess=preprocess, preprocessing_key=key)


class PatchLoader(ScanLoader):
    """Draws augmented batches of random patches until training ends."""

    @as_one_message
    def __init__(
        self,
        plan: Session,
        method: Method,
        dataset: Dataset,
        augmentation: Sequence[Any],
        batch_size: int | None,
    ) -> None:
        super().__init__(plan, method, dataset)
        self.batch_size, data = batch_size or 1, plan.data
        method.augmentation = Augmentation(augmentation, data)
        plan.model.check_augmentation(method.augmentation)
        if data.patch_size and data.spacing_mm:
            method.augmentation.check(channels := len(data.channels or [0]))
            for step in dataset.transform.transforms[2:]:
                PatchTransform(step, data.spacing_mm).check_preprocessing(channels)

    def load(self, cache: Path) -> Sampler:
        """Preprocess the training scans into the cache folder, and return the batch sampler."""
        return self.method.sampler(self._rows(), cache, self.batch_size)
