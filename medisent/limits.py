"""The largest inputs that medisent accepts. `docs/reference/files.md` lists them for users."""

import math
from collections.abc import Sequence

from medisent.errors import ImageError

MAX_VOXELS = 1_000_000_000
#: Of a fixed scan, and of its grid in a 3D registration network, which sees it whole.
MAX_REGISTERED_VOXELS, MAX_MATCHED_VOXELS = 200_000_000, 40_000_000
MAX_FILES = 200_000
#: A zip's unpacked size; and how many times its own size that may be, above `SMALL_ZIP_BYTES`.
MAX_ZIP_BYTES, MAX_ZIP_RATIO, SMALL_ZIP_BYTES = 50_000_000_000, 100, 50_000_000
MAX_ROWS = 200_000
MAX_TABLE_BYTES = 100_000_000
MAX_CLASSES = 255
MAX_RUNS = 5_000
#: The highest value of a class in a mask. ITK-SNAP and PNG hold no higher one.
MAX_CLASS_VALUE = 65_535


def check_voxels(shape: Sequence[int], source: object) -> None:
    """Refuse a shape, read from a header, before any memory is set aside for it."""
    size = " x ".join(str(int(n)) for n in shape)
    if any(n < 1 for n in shape):
        raise ImageError(f"{source}: the header is damaged: its size is {size}. Export it again.")
    if math.prod(int(n) for n in shape) > MAX_VOXELS:
        raise ImageError(
            f"{source}: too large: {size} voxels, over the limit of {MAX_VOXELS:,}. "
            "Crop or split the scan; if it is not really this large, its header is damaged."
        )
