"""Training from Python, through the `train.json` that the run will store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from medisent.catalogue.configs import train_config
from medisent.catalogue.settings import nest
from medisent.data.manifests.manifest import Manifests
from medisent.errors import MedisentError, SettingsError, unwrapped
from medisent.io.volume import PathLike
from medisent.runs.session import Session
from medisent.runs.tuning import bundle_or_pretrained


def train_run(
    bundle: str,
    manifest: Manifests,
    output_dir: Path,
    recipe: PathLike | None,
    overrides: Mapping[str, Any],
    **options: Any,
) -> Path:
    """Train one network, and return the run's folder. `medisent.train` describes the arguments."""
    bundle, overrides = bundle_or_pretrained(bundle, overrides)
    # Made here, because paths would not survive in a config, where `#`, `@` and `$` are syntax.
    session = Session(bundle, manifest, output_dir, recipe, nest(overrides), **options)
    session.prepare()
    return session.run(build_trainer(session))


def build_trainer(session: Session) -> Any:
    """Return the trainer that MONAI builds from the config of a planned run."""
    parser = ConfigParser(train_config(session.settings, is_planned=True) | {"plan": "$plan"})
    parser.globals["plan"] = session
    try:
        with torch.random.fork_rng([]):
            return parser.get_parsed_content("train::trainer")
    except RuntimeError as error:  # MONAI wraps whatever a constructor raises
        if isinstance(cause := unwrapped(error), MedisentError):
            raise cause from None
        what = str(error).partition(" with keywords")[0].removeprefix("Failed to instantiate ")
        raise SettingsError(
            f"The {what} cannot be built ({error.__cause__}). Correct its arguments."
        ) from error
