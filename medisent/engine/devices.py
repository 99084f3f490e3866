"""Choosing a device, and seeding its random numbers."""

import operator
import os
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import medisent
from medisent.errors import SettingsError


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device; for `auto`, a CUDA GPU, or else the CPU.

    Under `torchrun`, each rank of a node takes a GPU of its own.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name).startswith("mps") and not medisent.HAS_MPS_FALLBACK:
        raise SettingsError(
            "Apple's GPU lacks some operations, and torch was imported before medisent could let "
            "those run on the CPU. Put PYTORCH_ENABLE_MPS_FALLBACK=1 before the command."
        )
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


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Return whether to compute in bfloat16: for `auto`, where the hardware has it natively."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN's answer follows ONEDNN_MAX_CPU_ISA, but is also true where it would only emulate.
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    """Return the context in which convolutions compute in bfloat16, if that is `enabled`.

    A cache would hand a weight that was cast with no gradient on to where it needs one.
    """
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def keep_small_maps_in_float32(network: nn.Module) -> None:
    """Make convolutions of very small feature maps compute in float32.

    In bfloat16, oneDNN's convolutions can be wrong or NaN on a map no wider than the kernel.
    """

    def forward(layer: Any, features: Tensor, *rest: Any) -> Tensor:
        reach = (d * (k - 1) + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True))
        if all(map(operator.gt, features.shape[2:], reach)):
            return type(layer).forward(layer, features, *rest)
        with torch.autocast("cpu", enabled=False):
            return type(layer).forward(layer, features.float(), *rest)

    for layer in network.modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            vars(layer)["forward"] = MethodType(forward, layer)


def memory_gb(device: torch.device) -> float:
    """Return a GPU's whole memory, so that a plan does not depend on what else is running."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() / 1e9
    return torch.cuda.get_device_properties(device).total_memory / 1e9


def visible_gpus() -> list[str]:
    """Return the CUDA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    count, given = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return given.split(",")[:count] if given else list(map(str, range(count)))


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
