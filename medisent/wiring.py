"""The configs of run format 1 import this module. It only says how to upgrade them."""

from typing import Any

from medisent.errors import RunError, as_one_message


@as_one_message
def check_config(*arguments: Any) -> None:
    """Refuse the config, whose `initialize` calls this first."""
    raise RunError(
        "This config is from medisent 0.2.0 or earlier. Run `medisent upgrade RUN` on its run's "
        "folder, and repeat the command."
    )
