"""TensorBoard and MLflow, through MONAI's handlers. Each gets the rows of `history.csv`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medisent.engine.record import Record
from medisent.errors import SettingsError, require_extra
from medisent.io.atomic import make_folder

#: MONAI's handlers import these only when they are first used.
PACKAGES = {"tensorboard": ["tensorboard"], "mlflow": ["mlflow", "sqlalchemy", "alembic"]}


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is not installed."""
    for name in names:
        require_extra(f"Tracking with {name}", "tracking", *PACKAGES[name])


def tracking_handlers(names: Sequence[str], folder: Path, record: Record, title: str) -> list[Any]:
    """Return handlers that write into the folder, or to the server of `MLFLOW_TRACKING_URI`."""
    if not names:
        return []
    from monai.handlers import MLFlowHandler, TensorBoardStatsHandler
    from monai.utils import path_to_sqlite_uri

    make_folder(folder)
    options = {
        "iteration_log": lambda *_: (
            bool(record.history) and record.history[-1]["step"] == record.step
        ),
        "epoch_log": False,
        "output_transform": lambda _: {k: v for k, v in record.history[-1].items() if k != "step"},
    }
    handlers = []
    if "tensorboard" in names:
        handlers.append(TensorBoardStatsHandler(log_dir=str(folder), **options))
    if "mlflow" in names:
        try:
            handlers.append(
                MLFlowHandler(
                    path_to_sqlite_uri(str(folder / "mlruns.db")),
                    experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME", "medisent"),
                    run_name=title,
                    **options,
                )
            )
        except ValueError as error:
            raise SettingsError(f"MLFLOW_TRACKING_URI cannot be used: {error}") from error
    return handlers
