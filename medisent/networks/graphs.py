"""A network as TorchScript and as ONNX, with free batch and image size, checked against torch."""

import io
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medisent.errors import RunError
from medisent.fields import cubic_field
from medisent.networks.blocks import main_output

INPUT, OUTPUT, OPSET = "image", "pred", 20
#: How far an exported output may be from torch's, as a share of that one's largest value.
TOLERANCE = 1e-3
#: The share of outputs that may be further off. Binary anatomy turns rounding into whole steps.
TIES = 0.01


def sample_images(channels: int, patch_size: list[int], *, fixed: bool = False) -> list[Tensor]:
    """Return smooth random images: one to trace with, and two of other batch and image sizes.

    If `fixed`, all have the patch's size.
    """
    generator = torch.Generator().manual_seed(0)
    base = [min(size, 128 if len(patch_size) == 2 else 48) for size in patch_size]
    shapes = (
        (2, base),
        (1, [n + 13 - 4 * a for a, n in enumerate(base)]),
        (3, [n + 2 for n in base]),
    )
    if fixed:
        shapes = (2, patch_size), (1, patch_size), (3, patch_size)
    return [
        cubic_field(torch.rand(count, channels, *[7] * len(size), generator=generator), size)
        for count, size in shapes
    ]


class _MainOutput(nn.Module):
    """Keeps the finest logits of a network that lists several."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return main_output(self.network(image), image)


@torch.no_grad()
def _with_one_output(network: nn.Module, image: Tensor) -> nn.Module:
    return network if isinstance(network(image), Tensor) else _MainOutput(network)


def to_torchscript(
    network: nn.Module, images: list[Tensor], files: Mapping[str, str]
) -> tuple[bytes, float]:
    """Return the archive, which also holds these files, and its largest difference from torch."""
    network = _with_one_output(network, images[0])
    # The archive's root is named after its file, and MONAI Deploy looks in `model/extra/`.
    with _tracing(), tempfile.TemporaryDirectory() as scratch:
        torch.jit.save(_traced(network, images[0]), path := Path(scratch, "model.ts"), dict(files))
        with torch.jit.optimized_execution(False):
            return path.read_bytes(), _checked("TorchScript", torch.jit.load(path), network, images)


def _traced(network: nn.Module, image: Tensor) -> Any:
    """Trace a network, so that the tensors that it creates follow its input to any device."""
    traced = torch.jit.trace(network, image, check_trace=False)
    for module in traced.modules():
        for name in module._c._method_names():
            graph = module._c._get_method(name).graph
            constants = [node.output() for node in graph.findAllNodes("prim::Constant")]
            tensors = [value for value in graph.inputs() if value.type().kind() == "TensorType"]
            devices = [value for value in constants if value.type().kind() == "DeviceObjType"]
            if devices and tensors:
                of_input = graph.prependNode(graph.create("prim::device", tensors[:1])).output()
                of_input.setType(devices[0].type())
                for device in devices:
                    device.replaceAllUsesWith(of_input)
    return traced


class Traceable(nn.Module):
    """Lets `torch.jit.script`, and so MONAI's `ckpt_export`, take a network's checked trace.

    Attributes:
        example: The shape `(C, *spatial)` of an image that the network takes.
    """

    example: tuple[int, ...]

    def __prepare_scriptable__(self) -> nn.Module:
        channels, *size = self.example
        device = next(self.parameters()).device
        images = [image.to(device) for image in sample_images(channels, size, fixed=True)]
        return nn.Sequential(torch.jit.load(io.BytesIO(to_torchscript(self.eval(), images, {})[0])))


def to_onnx(
    network: nn.Module, images: list[Tensor], properties: Mapping[str, str]
) -> tuple[bytes, float]:
    """Return the model, with these metadata, and its largest difference from torch."""
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    network = _with_one_output(network, images[0])
    free = "xyz"[: images[0].ndim - 2] * (images[0].shape[2:] != images[1].shape[2:])
    axes = {0: "batch"} | dict(enumerate(free, 2))
    with _tracing():  # by tracing too, so that one way of keeping sizes free serves both
        stream, outputs = io.BytesIO(), network(images[1]).ndim
        torch.onnx.export(
            network,
            (images[0],),
            stream,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: axes, OUTPUT: {k: v for k, v in axes.items() if k < outputs}},
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(stream.getvalue())
    onnx.helper.set_model_props(model, dict(properties))
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def exported(image: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {INPUT: np.ascontiguousarray(image)})[0])

    return content, _checked("ONNX", exported, network, images)


@contextmanager
def _tracing() -> Iterator[None]:
    """Silence the tracer's warnings about sizes. The export is checked at other sizes instead."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        yield


@torch.no_grad()
def _checked(
    kind: str, exported: Callable[[Tensor], Tensor], network: nn.Module, images: list[Tensor]
) -> float:
    largest = 0.0
    for image in images:
        wanted, found = network(image), exported(image)
        errors = (found - wanted).abs() if found.shape == wanted.shape else wanted + torch.inf
        if (errors <= TOLERANCE * wanted.abs().max()).float().mean() < 1 - TIES:
            raise RunError(
                f"As {kind}, this network gives a different output than in torch for an input of "
                f"{list(image.shape)}, so nothing was written. Choose another --format."
            )
        largest = max(largest, float(errors.max()))
    return largest
