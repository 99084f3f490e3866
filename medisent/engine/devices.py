"""Choosing a device, and seeding its random numbers."""

import ctypes
import os
import platform

import numpy as np
import torch

from medisent.errors import SettingsError

#: As in glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device; for `auto`, a CUDA GPU, or else Apple's, or else the CPU.

    Under `torchrun`, each rank of a node takes a GPU of its own, and none takes Apple's.
    """
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and "LOCAL_RANK" not in os.environ
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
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


def memory_gb(device: torch.device) -> float:
    """Return a GPU's whole memory, so that a plan does not depend on what else is running."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() / 1e9
    return torch.cuda.get_device_properties(device).total_memory / 1e9


def visible_gpus() -> list[str]:
    """Return the CUDA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    count, given = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return given.split(",")[:count] if given else list(map(str, range(count)))


def keep_freed_memory() -> None:
    """Have glibc reuse a step's buffers. Mapping them afresh takes up to a quarter of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 512 * 2**20)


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
