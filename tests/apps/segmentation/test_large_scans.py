"""A large scan goes through in slabs, and gets what it would get whole."""

import numpy as np
import pytest
import torch
from hypothesis import given
from monai.inferers import sliding_window_inference
from scipy import ndimage
from torch.testing import assert_close

import medisent
from medisent import Volume, slabs
from medisent.apps.segmentation import model as segmenter
from medisent.apps.segmentation.doubt import SlabSigns, signs_of
from medisent.metrics.segmentation import dice
from medisent.networks import UNet, inference
from medisent.networks.inference import WindowInferer
from medisent.networks.stitching import stitched
from tests.helpers import TRAINED, blob, oblique, seeds


@given(seeds)
def test_slabs_are_resampled_as_the_whole_is(seed):
    old, new, given_count, count = np.random.default_rng(seed).integers(1, 20, 4).tolist()
    whole = torch.rand(2, 3, 4, old, generator=torch.Generator().manual_seed(seed))
    parts = list(slabs.along_z(whole.split(given_count, 3), old, new, count))
    wanted = torch.nn.functional.interpolate(whole, (4, new), mode="bilinear", antialias=True)
    assert_close(torch.cat(parts, 3), wanted)
    assert {part.shape[3] for part in parts[:-1]} <= {count}


def test_windows_blend_as_monais_do():
    """The windows' outputs differ by their means."""
    image = torch.rand(1, 1, 21, 17, 30, generator=torch.Generator().manual_seed(0)).cumsum(4)

    def network(windows):
        return windows - windows.mean((2, 3, 4), keepdim=True)

    ours = torch.cat(
        [*stitched(image, network, [8] * 3, overlap=0.5, stride=[1] * 3, at_once=3)], 4
    )
    theirs = sliding_window_inference(image, [8] * 3, 1, network, 0.5, mode="gaussian")
    assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(45, 33, 39), (40, 10, 47)])
def test_coarse_logits_of_windows_give_those_of_a_local_network_on_the_whole(monkeypatch, shape):
    monkeypatch.setattr(inference, "VOXELS_AS_PROBABILITIES", 0)
    torch.manual_seed(0)
    network, image = UNet(3, 1, 3, widths=[4]).eval(), torch.randn(1, 1, *shape)
    with torch.inference_mode():
        found = WindowInferer([32] * 3, overlap=0.5)(image, network)
        assert_close(found, network(image).softmax(1), atol=0.03, rtol=0)


def test_blank_windows_cost_one_run_and_change_nothing():
    image, calls = torch.zeros(1, 1, 32, 32, 32), []
    image[..., :4, :4, :4] = 1

    def network(windows):
        calls.append(len(windows))
        return 2 * windows + 1

    parts = stitched(image, network, [8] * 3, overlap=0.25, stride=[1] * 3, at_once=1)
    assert_close(torch.cat(list(parts), 4), 2 * image + 1)
    assert calls == [1, 1]


@given(seeds)
def test_the_signs_of_slabs_are_those_of_the_whole(seed):
    """Some voxels have no class of over one half. Odd seeds lose a part to post-processing."""
    noise = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(4, 24, 20, 12)), 2, axes=(1, 2, 3)
    )
    whole = torch.from_numpy(30 * noise).float().softmax(0)
    mask = whole.numpy().argmax(0)
    mask[: 9 * (seed % 2)] = 0
    signs = SlabSigns(12, mask if seed % 2 else None)
    list(signs.watch(whole.split(1 + seed % 5, 3)))
    for name, wanted in signs_of(whole.numpy(), mask, {"a": 1}).items():
        assert signs.of({name: 1})[name][:2] == pytest.approx(wanted[:2], rel=0.05, abs=1e-4)


@pytest.fixture(scope="module")
def solid(blobs, tmp_path_factory):
    settings = TRAINED | {"training.steps": 100, "data.patch_size": [16, 16, 8]}
    return medisent.train("unet", blobs, tmp_path_factory.mktemp("solid"), None, settings)


@pytest.mark.parametrize("spacing_mm", [(1.5, 1.5, 6.0), (1.2, 1.4, 4.0)])
@pytest.mark.parametrize("members", [["run"], ["solid"], ["run", "solid"]])
def test_a_scan_in_slabs_gets_the_mask_and_the_expected_dice_of_the_whole(
    request, monkeypatch, members, spacing_mm
):
    runs = [request.getfixturevalue(name) for name in members]
    model = medisent.load(runs, overrides={"model.organs": ["lv"], "model.precision": "float32"})
    monkeypatch.setattr(inference, "VOXELS_AS_PROBABILITIES", 0 if spacing_mm[2] == 6 else 10**9)
    image, label = blob(7, (41, 35, 21))
    whole = model.segment(scan := Volume(image, oblique(spacing_mm, 3)))
    monkeypatch.setattr(segmenter, "MOST_PROBABILITIES", 0)
    monkeypatch.setattr(slabs, "SLAB_VALUES", 10_000)
    monkeypatch.setattr(type(model), "outputs", None)  # which would hold all probabilities
    found = model.segment(scan)
    assert dice(whole.array == 2, label == 2) > 0.5, "a blank mask would show nothing"
    assert (found.array == whole.array).mean() > 0.9999
    assert found.checks["expected_dice"] == pytest.approx(whole.checks["expected_dice"], abs=0.01)
