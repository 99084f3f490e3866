"""A user's network and loss, with the sizes that the data decide."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from medisent.components import CLASS, OUTPUTS, Entry, as_entry, build, parameters_of
from medisent.engine.method import ClassAxis
from medisent.errors import SettingsError
from medisent.networks.blocks import main_output

NETWORK = "model.network (network_def)"


def sized(
    description: Mapping[str, Any], in_channels: int, out_channels: int, patch_size: Sequence[int]
) -> Entry:
    """Return a network's config entry, with the channel counts and size that its class takes."""
    sizes = {"spatial_dims": len(patch_size), "in_channels": in_channels}
    known = sizes | dict.fromkeys(OUTPUTS, out_channels) | {"img_size": list(patch_size)}
    taken = parameters_of(description, NETWORK)
    return as_entry(description) | {name: size for name, size in known.items() if name in taken}


def build_network(
    description: Mapping[str, Any], in_channels: int, out_channels: int, patch_size: Sequence[int]
) -> nn.Module:
    """Return the network, and refuse an argument that contradicts the data."""
    complete = sized(description, in_channels, out_channels, patch_size)
    for name in ("spatial_dims", "in_channels", *OUTPUTS):
        if description.get(name, size := complete.get(name)) != size:
            raise SettingsError(
                f"{NETWORK} has {name}={description[name]}, but this run needs {size}. Leave it "
                "out, and it is filled in."
            )
    if not isinstance(network := build(complete, NETWORK), nn.Module):
        raise SettingsError(f"{NETWORK}: {description[CLASS]} is no torch module. Give a network.")
    return network


@torch.no_grad()
def fitting_patch(
    description: Mapping[str, Any],
    in_channels: int,
    out_channels: int,
    patch_size: Sequence[int],
    *,
    may_grow: bool,
) -> list[int]:
    """Return the patch if the network takes it, or else the next larger size that it takes."""
    faults, multiples = [], (1, 4, 8, 16, 32, 64) if may_grow else (1,)
    for size in dict.fromkeys(tuple(n + -n % m for n in patch_size) for m in multiples):
        try:
            with torch.random.fork_rng([]):
                image = torch.rand(2, in_channels, *size)
                network = build_network(description, in_channels, out_channels, size)
                shape = main_output(network(image), image).shape
        except Exception as error:  # a wrong size raises many kinds, some as it is built
            faults.append(error)
            continue
        if shape == (2, out_channels, *size):
            return list(size)
        faults.append(ValueError(f"it gives {list(shape[1:])}, not {[out_channels, *size]}"))
    if isinstance(faults[-1], SettingsError):
        raise faults[-1]
    raise SettingsError(
        f"{NETWORK}: {description[CLASS]} cannot segment a patch of {list(patch_size)} "
        f"({faults[0]}). It must give a map for each class, at its input's size. Leave "
        "data.patch_size unset, or give a multiple of the network's stride."
    )


def output_axes(network: nn.Module, wider: nn.Module, *, first: int) -> dict[str, ClassAxis]:
    """Return the weights that grow by one in a copy of the network with one more output."""
    found, shapes = {}, {name: weight.shape for name, weight in wider.state_dict().items()}
    for name, weight in network.state_dict().items():
        if axes := tuple(a for a, size in enumerate(weight.shape) if shapes[name][a] == size + 1):
            found[name] = ClassAxis(axes, first)
    return found


class CustomLoss(nn.Module):
    """A user's loss, as a function of logits and one-hot labels."""

    def __init__(self, loss: Any, classes: int, dims: int) -> None:
        super().__init__()
        self.loss = loss
        self.takes_indices = any(getattr(part, "to_onehot_y", False) for part in self.modules())
        self._try(type(loss).__name__, torch.eye(classes).repeat(2, 1), dims)

    def forward(self, logits: Tensor, one_hot: Tensor) -> Tensor:
        """Return the mean loss. Both are `(B, 1 + classes, *spatial)`."""
        label = one_hot.argmax(1, keepdim=True) if self.takes_indices else one_hot
        return self.loss(logits, label).mean()

    def _try(self, name: str, rows: Tensor, dims: int) -> None:
        one_hot = rows.view(*rows.shape, *[1] * dims).repeat(1, 1, *[8] * dims)
        try:
            self(one_hot.clone().requires_grad_(), one_hot).backward()
        except Exception as error:  # another library's loss raises many kinds
            raise SettingsError(
                f"The loss {name} does not take logits and one-hot labels of {rows.shape[1]} "
                f"channels ({error}). Correct its arguments, or choose another."
            ) from error
        self.zero_grad()
