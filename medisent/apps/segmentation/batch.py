"""The batches of a segmentation method: the streams that it asks for, and the patches drawn."""

from typing import NamedTuple

import torch
from torch import Tensor


class Streams(NamedTuple):
    """The further patches, such as unlabelled ones, that a method needs in a batch.

    Attributes:
        unlabelled: How many patches of unlabelled rows, if there are such rows.
        restyled: How many labelled patches come in a second style too. If any do, so do all the
            unlabelled ones.
        pseudo_share: The share of the labelled patches with pseudo-labels, once there are some.
        real_styles: The chance that a truly labelled patch gets a pseudo-labelled one's style.
        episodes: Whether the last half of the truly labelled patches is from one domain, and the
            first half from the others.
        motion: How many pairs of frames of unlabelled cines.
    """

    unlabelled: int = 0
    restyled: int = 0
    pseudo_share: float = 0.0
    real_styles: float = 0.0
    episodes: bool = False
    motion: int = 0

    @property
    def reads_unlabelled(self) -> bool:
        """Whether any stream takes patches from rows that have no label."""
        return bool(self.unlabelled or self.pseudo_share or self.motion)


class Motion(NamedTuple):
    """Frames `(n, C, *spatial)`, and `(n, 2)`: the first's phase and the step to the second's."""

    earlier: Tensor
    later: Tensor
    times: Tensor


class Batch(NamedTuple):
    """Augmented patches: the unlabelled ones, then the pseudo-labelled, then the labelled.

    Attributes:
        image: `(B, C, *spatial)`.
        label: Class indices `(B, *spatial)`: 0 is background, and -1 is ignored.
        annotated: `(B, classes)`: which classes each patch labels, background not counted.
        restyled: The first few images again, with the same geometry and another appearance.
        domain: `(B,)`: indices into the sorted domains of the training rows.
        unlabelled: How many of the patches are unlabelled.
        pseudo_labelled: How many have a pseudo-label.
        meta_test: For episodes, how many of the last are from the one domain.
        motion: Pairs of cine frames, if the method asks for them.
    """

    image: Tensor
    label: Tensor
    annotated: Tensor
    restyled: Tensor
    domain: Tensor
    unlabelled: int
    pseudo_labelled: int = 0
    meta_test: int = 0
    motion: Motion | None = None

    @property
    def labelled(self) -> slice:
        """The patches of `image` that have a label or a pseudo-label."""
        return slice(self.unlabelled, None)

    @property
    def patches(self) -> slice:
        """Where the patches are in `all_images`, after the restyled copies."""
        return slice(len(self.restyled), len(self.restyled) + len(self.image))

    def all_images(self) -> Tensor:
        """Return the restyled copies and then the patches, for one pass through a network."""
        return torch.cat([self.restyled, self.image])

    def of_patches(self, outputs: Tensor) -> Tensor:
        """Drop the restyled copies from a network's outputs for `all_images`."""
        return outputs[self.patches]
