"""The GPU path. Without a GPU, torch's meta device stands in: it has shapes, but no values.

So it fails on a tensor from the wrong device, and on anything that would wait for a GPU's result.
"""

import functools
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import medisent
from medisent import MedisentError
from medisent.apps.representation.phantoms import write_beating_phantom
from medisent.catalogue.bundles import bundle_names
from medisent.engine.devices import autocast, keep_small_maps_in_float32, uses_bfloat16
from medisent.engine.feed import _tensors
from medisent.metrics.segmentation import dice
from medisent.networks import inference, stitching
from medisent.networks.blocks import channels_last, conv, in_fast_layout
from medisent.networks.fast import FastInferer
from medisent.networks.inference import WindowInferer, placed
from tests.apps.pseudo_healthy.test_pseudo_healthy import write_heads
from tests.apps.segmentation.test_generalisation import trainer_of
from tests.apps.test_methods import MASKLESS, build
from tests.engine.on_ranks import BUNDLES
from tests.hearts import phantom_cine
from tests.helpers import TINY, TRAINED, provenance, write_blobs
from tests.modalities import write_pairs, write_two_modalities

DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
WRITERS = {
    "cines": partial(write_beating_phantom, count=12),
    "blobs": write_blobs,
    "modalities": write_two_modalities,
    "pairs": write_pairs,
    "heads": write_heads,
}
CHANGES = "elastic", "swell", "stains", "gin", "curve", "fourier", "dct", "bigaug"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sdnet", "munit", "registration"])
def test_every_augmentation_runs_on_the_device_without_waiting(tmp_path, name, device):
    data, overrides = BUNDLES[name]
    overrides = overrides | {f"data.{key}": 1 for key in CHANGES}
    patches = trainer_of(name, WRITERS[data](tmp_path), tmp_path / "run", overrides).dataset
    batch = patches.draw(np.random.default_rng(0), torch.device(device))
    assert {tensor.device.type for tensor in _tensors(batch)} == {device}


def test_drawing_a_batch_during_the_step_before_changes_nothing(blobs, tmp_path):
    overrides = TINY | {"model.adversary": True, "model.binarisation": "gumbel"}
    early, late = (trainer_of("sdnet", blobs, tmp_path / name, overrides) for name in "ab")
    early.feed.overlaps = True
    early.run()
    late.run()
    assert (list(early.feed.ready), list(late.feed.ready)) == ([4], [])
    assert_close(early.record.kept, late.record.kept, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
def test_compiled_parts_train_as_the_plain_ones_do(blobs, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    runs = [
        medisent.train("unet", blobs, tmp_path / on, None, TINY | {"training.compile": on})
        for on in ("false", "true")
    ]
    assert len(graphs) >= 2
    assert_close(*(medisent.load(run).network.state_dict() for run in runs))


def test_dgnet_refuses_to_be_compiled(blobs, tmp_path):
    with pytest.raises(MedisentError, match="cannot be compiled"):
        medisent.train("dgnet", blobs, tmp_path, None, {"training.compile": True})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", sorted(set(bundle_names()) - {"registration", "dafnet", *MASKLESS})
)
def test_a_cine_goes_through_the_device_in_one_batch(name, device):
    network, sizes = build(name)[1].network.to(device).eval(), []
    network.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    frames = [torch.rand(1, 200, 180, 3, device=device)] * 4
    windows = WindowInferer([256, 256])
    fast = FastInferer(windows, margin=4, multiple=4, one_piece=True)
    with torch.inference_mode():
        outputs = list((fast if name == "sdnet" else windows).frames(frames, network))
    assert [(output.shape, output.device.type) for output in outputs] == [
        ((3, 200, 180, 3), device)
    ] * 4
    assert sizes == [12]


def test_a_large_scan_stays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(inference, "VOXELS_ON_DEVICE", 100)
    devices = [placed(torch.ones(size), torch.device("meta")).device.type for size in (100, 101)]
    assert devices == ["meta", "cpu"]


@pytest.mark.parametrize("window", [(8, 8), (64, 64), (8, 8, 4)])
@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, RuntimeError])
def test_windows_go_fewer_at_once_when_memory_runs_short(window, fault):
    scan, room, refused = torch.randn(1, 1, 19, 13, 7), 2, []

    def network(image):
        if len(image) > room:
            refused.append(len(image))
            raise fault("DefaultCPUAllocator: can't allocate memory" * (fault is RuntimeError))
        return torch.cat([image, -image], 1)

    assert_close(WindowInferer(window)(scan, network)[:, :1], (2 * scan).sigmoid())
    assert refused
    assert refused == sorted(set(refused), reverse=True)
    room = 0
    with pytest.raises(MemoryError, match="One window"):
        WindowInferer(window)(scan, network)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="channels"):
        WindowInferer((8, 8))(torch.ones(1, 2, 8, 8, 4), torch.nn.Conv2d(1, 2, 1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_stitching_on_the_cpu_in_half_precision_gives_the_same_mask(
    run, blobs, monkeypatch, device
):
    model = medisent.load(run, device, overrides={"model.window": 16})
    usual = model.segment(scan := blobs.with_name("s5.nii.gz"))
    monkeypatch.setattr(inference, "VOXELS_ON_DEVICE", 0)
    monkeypatch.setattr(stitching, "VALUES_IN_FLOAT32", 0)
    assert (model.segment(scan).array == usual.array).mean() > 0.999


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_moves_few_voxels_of_a_cine(device):
    scan = phantom_cine()[0]
    scan = medisent.Volume(scan.array[:, :, 3:5, :2], scan.affine)
    exact = medisent.load("cardiac_cine", "cpu", overrides={"model.precision": "float32"})
    given = {"model.precision": "bfloat16", "model.flags": False}
    model, kinds = medisent.load("cardiac_cine", device, overrides=given), set()
    head = model.network.anatomy_encoder.head
    head.register_forward_hook(lambda _, __, output: kinds.add(output.dtype))
    ours, theirs = model.segment(scan).array, exact.segment(scan).array
    assert min(dice(ours == value, theirs == value) for value in (1, 2, 3)) > 0.99
    assert kinds == {torch.bfloat16}
    assert medisent.load("cardiac_cine", device).fingerprint == exact.fingerprint


@pytest.mark.parametrize(
    ("size", "stride"), [((2, 3, 2), 1), ((4, 1, 6), 2), ((1, 6, 6), 2), ((4, 4, 4), 1)]
)
def test_bfloat16_on_a_small_map_gives_the_output_and_the_gradient_of_float32(size, stride):
    torch.manual_seed(0)
    layer, maps = conv(3, 64, 64, 3, stride), channels_last(torch.randn(2, 64, *size))
    in_fast_layout(layer, 3)
    keep_small_maps_in_float32(layer)
    found = []
    for is_mixed in (False, True):
        with autocast(torch.device("cpu"), is_mixed):
            output = layer(maps)
        found.append([output, *torch.autograd.grad(output.float().square().sum(), layer.weight)])
    assert all((a - b).norm() < 0.02 * a.norm() for a, b in zip(*found, strict=True))
    assert (output.dtype == torch.bfloat16) == (min(size) > 3)


@pytest.mark.parametrize("is_native", [False, True])
def test_auto_takes_bfloat16_only_on_a_processor_that_has_it(monkeypatch, is_native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    found = [uses_bfloat16(name, torch.device("cpu")) for name in ("auto", "float32", "bfloat16")]
    assert found == [is_native, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("name", bundle_names())
def test_every_bundle_trains_and_resumes_on_a_gpu(tmp_path, name):
    data, overrides = BUNDLES[name]
    given = name, WRITERS[data](tmp_path), tmp_path / "run", None
    for steps in (4, 8):
        budget = {"training.steps": steps, "training.minutes": None}
        run = medisent.train(*given, overrides | budget, device="cuda", resume=True)
    assert (provenance(run)["steps"], provenance(run)["device"]) == (8, "cuda")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile's own, which it hides
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_learns_the_blobs(blobs, tmp_path, compiled):
    overrides = TRAINED | {"training.compile": compiled}
    run = medisent.train("sdnet", blobs, tmp_path, None, overrides, device="cuda")
    assert medisent.evaluate(blobs, run, device="cuda").scores["dice"].mean() > 0.85
