"""Training from Python, through a bundle's own `train.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from medisent.bundle.catalogue import SECTIONS, find_bundle
from medisent.bundle.session import Session
from medisent.bundle.settings import nest
from medisent.bundle.tuning import bundle_or_donor
from medisent.data.manifest import Manifests
from medisent.errors import unwrapped
from medisent.io.volume import PathLike


def train_run(
    bundle: str,
    manifest: Manifests,
    output_dir: Path,
    recipe: PathLike | None,
    overrides: Mapping[str, Any],
    *,
    dataset_dir: PathLike | None = None,
    device: str,
    resume: bool,
    overwrite: bool = False,
    trust: bool,
) -> Path:
    """Train one network, and return the run's folder. `medisent.train` describes the arguments."""
    bundle, overrides = bundle_or_donor(bundle, overrides)
    config = ConfigParser.load_config_file(find_bundle(bundle).folder / "configs/train.json")
    # Built here, because paths would not survive in a config, where `#`, `@` and `$` are syntax.
    session = Session(
        bundle,
        manifest,
        output_dir,
        base={name: config[name] for name in SECTIONS},
        recipe=recipe,
        overrides=nest(overrides),
        dataset_dir=dataset_dir,
        device=device,
        resume=resume,
        overwrite=overwrite,
        trust=trust,
    )
    parser = ConfigParser(config | {"session": "$session"})
    parser.globals["session"] = session
    try:
        trainer = parser.get_parsed_content("train::trainer")
    except RuntimeError as error:  # MONAI wraps whatever a constructor raises
        session.close()
        raise unwrapped(error) from None
    return session.run(trainer)
