"""Saving tensors whole, and loading them safely and strictly."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medisent.errors import RunError
from medisent.io.atomic import write_bytes


def serialised(content: Mapping[str, Any]) -> bytes:
    """Return the bytes that `torch.save` would write."""
    stream = io.BytesIO()
    torch.save(content, stream)
    return stream.getvalue()


def save_tensors(path: Path, content: Mapping[str, Any]) -> None:
    """Save tensors atomically."""
    write_bytes(path, serialised(content))


def load_tensors(path: Path) -> dict[str, Any]:
    """Read tensors and plain values onto the CPU, without running any code from the file."""
    if not path.is_file():
        raise RunError(
            f"{path}: no such file, so there are no trained weights. Train first, or resume the "
            "run; under monai.bundle run, give the run's folder as --bundle_root."
        )
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # unpickling fails in many ways
        raise RunError(
            f"{path}: damaged, or not a file of plain tensors. Copy it again from its run."
        ) from error


def load_weights(network: nn.Module, weights: Mapping[str, Any], source: Path) -> None:
    """Load a flat state dict that fits the network exactly."""
    shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    found = {
        k: tuple(v.shape) if isinstance(v, Tensor) else "no tensor" for k, v in weights.items()
    }
    for name in [*shapes, *found]:
        if shapes.get(name) != found.get(name):
            raise RunError(
                f"{source}: these weights do not fit the network: {name} is "
                f"{found.get(name, 'absent')} in the file and {shapes.get(name, 'absent')} in the "
                "network. Use the settings and the network_def of the run that made them."
            )
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise RunError(f"{source}: the weights hold NaN or infinite values. Train them again.")
    network.load_state_dict(weights)


def copy_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return a flat state dict on the CPU that further training leaves as it is."""
    return {name: t.detach().cpu().contiguous().clone() for name, t in network.state_dict().items()}


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    """Return a hash of the weights' names and values, independent of their file."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].cpu().numpy().tobytes())
    return digest.hexdigest()
