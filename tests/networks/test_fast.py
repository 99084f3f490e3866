import numpy as np
import pytest
import torch
from monai.inferers import SliceInferer
from scipy.ndimage import maximum_filter

import medisent
from medisent import MedisentError, Volume
from medisent.metrics.segmentation import dice
from medisent.networks.inference import WindowInferer
from medisent.networks.partial import PartialNetwork, folded
from medisent.networks.unet import UNet
from tests.hearts import phantom_cine


@pytest.fixture
def network():
    torch.manual_seed(0)
    unet = UNet(2, 1, 3, widths=[4, 8, 8], strides=[[2, 2]] * 3)
    for _ in range(40):
        unet(torch.rand(2, 1, 16, 16))
    return unet.eval().requires_grad_(False)


def test_folding_leaves_no_norm_and_the_same_output(network):
    image, lean = torch.rand(2, 1, 30, 20), folded(network)
    assert ("BatchNorm" in repr(network), "BatchNorm" in repr(lean)) == (True, False)
    torch.testing.assert_close(lean(image), network(image), atol=1e-4, rtol=0)


def test_slices_that_fit_the_window_give_what_monai_gives(network):
    scans = torch.rand(2, 1, 24, 20, 3)
    theirs = SliceInferer(spatial_dim=2, roi_size=(24, 20))(scans, network).softmax(1)
    torch.testing.assert_close(WindowInferer([32, 32])(scans, network), theirs)


def test_a_part_is_far_nearer_to_the_whole_than_a_crop_is(network):
    images, box = torch.rand(2, 1, 64, 72), (slice(8, 48), slice(24, 64))
    with PartialNetwork(network) as partial:
        whole = partial.whole(images)
        part = partial.part(images[1:], box, 1)
    torch.testing.assert_close(whole, network(images), atol=1e-4, rtol=0)
    outputs = part, network(images[1:, :, *box])
    near, far = ((output - whole[1:, :, *box])[..., 8:-8, 8:-8].abs().mean() for output in outputs)
    assert near < far / 5


def cine(places, shading=0):
    """The phantom's beating heart, at each of these places in a field that holds little else."""
    scan, label = phantom_cine()
    hearts = np.where(maximum_filter(label.array, (7, 7, 1, 1)), scan.array, 20)
    array = np.full((170, 150, 2, len(places)), 20.0)
    for frame, (x, y) in enumerate(places):
        array[x : x + 70, y : y + 70, :, frame] = hearts[26:96, 34:104, 2:4, frame + 1]
    array[-30:, :, :, 1:] += shading
    return Volume(array, scan.affine)


@pytest.mark.parametrize(
    ("scan", "flips", "saves"),
    [
        (([(40, 30)] * 5,), False, True),
        (([(40, 30)] * 4,), True, True),
        (([(40, 30), (50, 30), (62, 36)],), False, False),
        (([(0, 0), (100, 80), (0, 80)],), False, False),
        (([(0, 0)] * 3, 200), False, False),
    ],
    ids=["beating", "with flips", "drifting", "jumping", "changing elsewhere"],
)
def test_the_fast_path_gives_the_plain_masks(small_heart, scan, flips, saves):
    voxels, masks = [], []
    for fast in (True, False):
        overrides = {"fast": fast, "flips": flips, "flags": False, "window": [384]}
        overrides["precision"] = "float32"  # bfloat16's rounding alone moves a few edge voxels
        model = medisent.load(small_heart, "cpu", overrides={"model": overrides})
        voxels.append(seen := [])
        model.network.register_forward_hook(lambda _, i, o, seen=seen: seen.append(i[0].numel()))
        masks.append(model.segment(cine(*scan)).array)
    assert (masks[1] == 3).any((0, 1, 2)).all()
    assert min(dice(masks[0] == value, masks[1] == value) for value in (1, 2, 3)) >= 0.999
    assert (sum(voxels[0]) < 0.6 * sum(voxels[1])) == saves


def test_fast_is_refused_where_it_would_change_the_mask(blobs, tmp_path):
    with pytest.raises(MedisentError, match="fast needs"):
        medisent.train("unet", blobs, tmp_path, overrides={"model": {"fast": 1, "norm": "group"}})
