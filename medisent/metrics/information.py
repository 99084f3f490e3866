"""Information over bias (Liu et al. 2021): how well an image can be reconstructed from a code."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from medisent.errors import MedisentError
from medisent.metrics.arrays import as_array, paired_samples

if TYPE_CHECKING:
    from torch import Tensor

#: Images are averaged down to at most this size along each axis, by the number of axes.
SIDE = {2: 32, 3: 12}
BATCH = 16


class InformationOverBias(NamedTuple):
    """`ratio` is `bias_mse / code_mse`: about 1 for a code that says nothing about the image.

    Attributes:
        ratio: The information over bias.
        code_mse: The test error of a decoder that is given the code.
        bias_mse: That of the same decoder given all ones, or of the mean image if that is lower.
    """

    ratio: float
    code_mse: float
    bias_mse: float


def information_over_bias(
    codes: Any, images: Any, *, test: Any = None, steps: int = 300, seed: int = 0
) -> InformationOverBias:
    """Train a fresh decoder from codes to images, and another from all ones, and compare them.

    Values compare only under this decoder and the same `steps`. An undertrained all-ones decoder
    would flatter any code, so the bias is never taken to be worse than the mean training image.

    Args:
        codes: Vectors `(n, Z)`, or maps `(n, K, *spatial)`.
        images: `(n, C, *spatial)`, with two or three spatial axes.
        test: Booleans `(n,)` that mark the samples to score on; the rest train. Mark whole
            subjects. By default, the last quarter.
        steps: Adam steps for each decoder.
        seed: For the decoders' first weights and their batches.
    """
    import torch  # here, so that the other metrics load without it

    codes, images = paired_samples(codes, images, least=4)
    count, dims = len(images), images.ndim - 2
    held = np.arange(count) >= 0.75 * count if test is None else as_array(test).astype(bool)
    if dims not in SIDE:
        raise MedisentError(f"images must be (n, C, x, y[, z]), not {images.shape}.")
    if held.shape != (count,) or held.all() or not held.any():
        raise MedisentError(
            f"`test` needs one boolean for each of the {count} samples: true for the test set, "
            "and false for training. Each set needs a sample."
        )

    marked = torch.as_tensor(held)
    size = [min(side, SIDE[dims]) for side in images.shape[2:]]
    target, code = (torch.as_tensor(x.astype(np.float32)) for x in (images, codes))
    target = torch.nn.functional.interpolate(target, size, mode="area")
    if code.ndim == target.ndim:
        code = torch.nn.functional.interpolate(code, size, mode="area")
    else:
        code = code.reshape(count, -1)
        code = code - code[~marked].mean(0)
        code = code / code[~marked].std(correction=0).clamp(min=1e-8)
    # Decoders predict the difference from the mean training image, in units of its deviation.
    target = target - target[~marked].mean(0)
    scale = float(target[~marked].std().clamp(min=1e-8))
    with torch.inference_mode(False), torch.enable_grad():
        code_mse, ones_mse = (
            scale**2 * _test_error(given.clone(), target / scale, held, steps, seed)
            for given in (code, torch.ones_like(code))
        )
    bias_mse = min(ones_mse, float(target[marked].square().mean()))
    return InformationOverBias(bias_mse / max(code_mse, 1e-20), code_mse, bias_mse)


def _test_error(code: Tensor, target: Tensor, held: np.ndarray, steps: int, seed: int) -> float:
    import torch
    from torch import nn

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if code.ndim == 2:
            outputs = math.prod(target.shape[1:])
            layers = [nn.Linear(code.shape[1], 32), nn.Linear(32, 32), nn.Linear(32, outputs)]
        else:
            conv: Any = nn.Conv2d if code.ndim == 4 else nn.Conv3d
            widths = [(code.shape[1], 8), (8, 8), (8, target.shape[1])]
            layers = [conv(inputs, outputs, 3, padding=1) for inputs, outputs in widths]
    decoder = nn.Sequential(layers[0], nn.LeakyReLU(0.2), layers[1], nn.LeakyReLU(0.2), layers[2])
    optimizer = torch.optim.Adam(decoder.parameters())
    random, training = np.random.default_rng(seed), np.flatnonzero(~held)

    def error(rows: np.ndarray) -> Tensor:
        return (decoder(code[rows]).reshape(target[rows].shape) - target[rows]).square().mean()

    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
        optimizer.zero_grad()
        error(random.choice(training, BATCH)).backward()
        optimizer.step()
    with torch.no_grad():
        return float(error(np.flatnonzero(held)))
