"""Registration with no trained model."""

from typing import get_args

from medisent.apps.registration.result import Registration, load_pair
from medisent.apps.registration.solver import Kind, solve
from medisent.engine.devices import choose_device
from medisent.errors import SettingsError, suggest
from medisent.io.volume import PathLike, Volume


def register(
    moving: PathLike | Volume,
    fixed: PathLike | Volume,
    *,
    transform: Kind = "deformable",
    device: str = "auto",
) -> Registration:
    """Align one 3D scan with another, of any contrast and grid. It needs no trained model.

    A stage that does not clearly improve the match is dropped. Check the result's `flags`.

    Args:
        moving: A path, a volume, or an image of another library.
        fixed: Likewise. Results are on its grid.
        transform: The last stage: `rigid`, `affine` or `deformable`.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
    """
    if transform not in (kinds := get_args(Kind)):
        raise SettingsError(f"There is no transform {transform!r}. {suggest(transform, kinds)}")
    pair = load_pair(moving, fixed)
    return Registration.of(*pair, solve(*pair, transform, choose_device(device)))
