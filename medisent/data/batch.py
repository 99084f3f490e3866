"""What a method asks for in a batch, and what it gets."""

from typing import NamedTuple

from torch import Tensor


class Streams(NamedTuple):
    """What a method needs in a batch beside the labelled patches.

    Attributes:
        unlabelled: How many patches of unlabelled rows, if there are such rows.
        restyled: How many labelled patches come in a second style too. If any do, so do all the
            unlabelled ones.
        guessed: The share of the labelled patches that have pseudo-labels, once there are some.
        episodes: Whether the last half of the truly labelled patches is from one domain, and the
            first half from the others.
        motion: How many pairs of frames of unlabelled cines.
        sides: How many patches of the source modality, and as many of the target.
        pairs: How many patches of scans of both modalities, if a subject has both.
        misalignment: The largest deviation of the warp between the two, in the finest voxels.
        lesions: How many diseased patches, beside twice as many healthy ones.
        unpaired: Whether the masks must be other subjects'. There are then no labelled patches.
        mirrored: Whether those patches come with the other side of the body.
        sites: Each domain and modality, if a batch is to be swatches of them.
    """

    unlabelled: int = 0
    restyled: int = 0
    guessed: float = 0.0
    episodes: bool = False
    motion: int = 0
    sides: int = 0
    pairs: int = 0
    misalignment: float = 0.0
    lesions: int = 0
    unpaired: bool = False
    mirrored: bool = False
    sites: tuple[tuple[str, str], ...] = ()

    @property
    def reads_unlabelled(self) -> bool:
        """Whether any of them takes patches from rows that have no label."""
        others = self.motion, self.sides, self.lesions, self.sites
        return bool(self.unlabelled or self.guessed or any(others))


class Motion(NamedTuple):
    """Frames `(n, C, *spatial)`, and `(n, 2)`: the first's phase and the step to the second's."""

    earlier: Tensor
    later: Tensor
    times: Tensor


class Sides(NamedTuple):
    """Unpaired patches of the source modality, and then as many of the target.

    Attributes:
        image: `(2n, 1, *spatial)`, with the scans' own appearance.
        restyled: The same, with another.
        side: `(2n,)`: 0 for the source, and 1 for the target.
        label: Of the source's patches, as in a batch.
        annotated: Likewise.
    """

    image: Tensor
    restyled: Tensor
    side: Tensor
    label: Tensor
    annotated: Tensor


class Lesions(NamedTuple):
    """Patches with a lesion and without.

    Each image comes with two hints: its mirror image, or else 0, and a slice nearby.

    Attributes:
        diseased: `(n, 3, *spatial)`.
        certain: `(n,)`: whether a patch's slice is known to have a lesion.
        healthy: `(2n, 3, *spatial)`.
        masks: `(2n, *spatial)`: class indices of lesions, placed as they were in their own scans.
    """

    diseased: Tensor
    certain: Tensor
    healthy: Tensor
    masks: Tensor


class Swatches(NamedTuple):
    """Patches `(n, 1, *spatial)`, tiles from all over each one's scan, and its site's index."""

    image: Tensor
    tiles: Tensor
    site: Tensor


class Batch(NamedTuple):
    """Augmented patches: the unlabelled ones, then the pseudo-labelled, then the labelled.

    Attributes:
        image: `(B, C, *spatial)`.
        label: Class indices `(B, *spatial)`: 0 is background, and -1 is ignored.
        annotated: `(B, classes)`: which classes each patch labels, background not counted.
        restyled: The first few images again, with the same geometry and another appearance.
        domain: `(B,)`: indices into the sorted domains of the training rows.
        modality: `(B,)`: likewise.
        unlabelled: How many of the patches are unlabelled.
        guessed: How many are pseudo-labelled.
        apart: For episodes, how many of the last are from the one domain.
        motion: Further patches, if the method asks for them.
        sides: Likewise.
        pairs: Likewise: `(n, 2, *spatial)`, the moving image and the fixed, warped apart.
        lesions: Likewise.
        swatches: Likewise.
        attributes: For a method that takes views: `(B, A)`, with NaN where one is unknown.
        growth: Likewise: `(n, 2, C, *spatial)`, an earlier and a later view of one subject.
    """

    image: Tensor
    label: Tensor
    annotated: Tensor
    restyled: Tensor
    domain: Tensor
    modality: Tensor
    unlabelled: int
    guessed: int = 0
    apart: int = 0
    motion: Motion | None = None
    sides: Sides | None = None
    pairs: Tensor | None = None
    lesions: Lesions | None = None
    swatches: Swatches | None = None
    attributes: Tensor | None = None
    growth: Tensor | None = None
