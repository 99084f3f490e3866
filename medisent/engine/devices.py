"""Choosing a device, and seeding its random numbers."""

import os

import numpy as np
import torch

from medisent.errors import SettingsError


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device; for `auto`, a CUDA GPU if there is one, and else the CPU.

    Under `torchrun`, each rank of a node takes a GPU of its own.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise SettingsError(
            f"The device {name!r} cannot be used here. Choose auto or cpu; for cuda, install a "
            "CUDA build of torch and check `nvidia-smi`."
        ) from error
    return device


def seed_step(seed: int, step: int, device: torch.device, *, rank: int = 0) -> np.random.Generator:
    """Seed torch from the step's number, and return a NumPy generator seeded likewise.

    A step's randomness then needs no history, so no generator's state goes into a checkpoint.
    """
    random = np.random.default_rng([seed, step, *[rank] * bool(rank)])
    value = int(random.integers(2**63))
    if device.type == "cpu":
        torch.default_generator.manual_seed(value)  # torch.manual_seed also queues work for CUDA
    else:
        torch.manual_seed(value)
    return random
