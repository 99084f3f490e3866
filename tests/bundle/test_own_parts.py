"""A user's network, loss and transforms."""

import json
import sys

import numpy as np
import pytest
import torch
from monai.losses import DiceLoss
from monai.networks.nets import SegResNet

import medisent
from medisent import MedisentError, Volume
from medisent.losses.segmentation import on_partial_labels
from medisent.resources import BUNDLES
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401
from tests.helpers import TINY, blob, oblique, provenance, read_rows, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:", "ignore:.*[dD]uplicate")

QUICK = {key: value for key, value in TINY.items() if key != "model.widths"}
TYPED = {key.replace(".", "::"): value for key, value in QUICK.items()}
SMALL = {"init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]}
SEGRESNET = {"_target_": "SegResNet", **SMALL}
ODD_SCAN = Volume(blob(9, (37, 21, 3))[0], oblique((1.5, 1.5, 6.0)))


def train(bundle, manifest, folder, settings, **options):
    return medisent.train(bundle, manifest, folder, None, QUICK | settings, **options)


def weights(run):
    return torch.load(run / "models/model.pt")


def test_network_def_in_a_second_file_is_what_learns_and_is_saved(blobs, tmp_path):
    (overlay := tmp_path / "mine.json").write_text(
        json.dumps({"width": 8, "network_def": SEGRESNET | {"init_filters": "@width"}})
    )
    run, longer = tmp_path / "run", {"training::steps": 80, "training::learning_rate": 0.01}
    given = {"manifest": str(blobs), "output_dir": str(run)}
    bundle_run([BUNDLES / "unet/configs/train.json", overlay], **given, **TYPED | longer)
    SegResNet(2, in_channels=1, out_channels=3, **SMALL).load_state_dict(weights(run))
    model = medisent.load(run)
    assert type(model.network) is SegResNet
    assert medisent.evaluate(blobs, model).scores["dice"].mean() > 0.85
    given |= {"output_dir": str(tmp_path / "masks"), "bundle_root": str(run)}
    bundle_run([run / "configs/inference.json", overlay], **given)
    mask = medisent.read_volume(tmp_path / "masks/s5.nii.gz")
    np.testing.assert_array_equal(mask.array, model.segment(blobs.with_name("s5.nii.gz")).array)


@pytest.mark.parametrize("bundle", ["unet", "sdnet", "dgnet", "vmfnet"])
def test_such_a_run_resumes_loads_tunes_and_exports(blobs, tmp_path, bundle):
    settings = {
        "model.network": SEGRESNET,
        "training.loss": {"_target_": "monai.losses.DiceFocalLoss", "gamma": "2"},
        "data.transforms": [{"_target_": "RandGibbsNoised", "keys": "image", "prob": 1}],
    }
    run = train(bundle, blobs, tmp_path / "run", settings | {"training.steps": 2})
    medisent.train(bundle, blobs, run, None, {"training.steps": 3}, resume=True)
    assert provenance(run)["steps"] == 3
    model = medisent.load(run)
    assert any(isinstance(part, SegResNet) for part in model.network.modules())
    assert model.segment(ODD_SCAN).array.shape == (37, 21, 3)

    rows = [row | {"classes": "disc=2 myo=1 absent=3"} for row in read_rows(blobs)]
    still = {"data.classes": "disc,myo,absent"} | {
        "training.steps": 1,
        "training.learning_rate": 1e-9,
        "training.muon_rate": 1e-9,
    }
    with pytest.warns(medisent.MedisentWarning, match="absent"):
        tuned = medisent.train(
            run, write_rows(tmp_path / "m.csv", rows), tmp_path / "t", None, still
        )
    if bundle in ("unet", "sdnet"):  # `myo` has moved from the first place to the second
        (name,) = (name for name in weights(run) if name.endswith("conv_final.2.conv.weight"))
        first = int(bundle == "unet")
        torch.testing.assert_close(weights(tuned)[name][first + 1], weights(run)[name][first])
    script = torch.jit.load(medisent.export(run, tmp_path / "out", "torchscript")["torchscript"])
    image = torch.rand(3, 1, 24, 24)
    torch.testing.assert_close(script(image), model.network(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("network", "patch"),
    [
        ({"_target_": "UNet", "channels": [4] * 6, "strides": [2] * 5, "norm": "batch"}, [32, 32]),
        ({"_target_": "BasicUNetPlusPlus", "features": [4] * 6}, [32, 32]),
        ({"_target_": "SegResNetDS", "init_filters": 4, "dsdepth": 2}, [32, 32]),
        (
            {"_target_": "DynUNet", "kernel_size": [3] * 3, "strides": [1, 2, 2],
            "filters": [4] * 3, "upsample_kernel_size": [2, 2], "deep_supervision": "true"},
            [32, 28],
        ),
    ],
)  # fmt: skip
def test_the_patch_grows_to_fit_and_deep_supervision_is_taken(blobs, tmp_path, network, patch):
    settings = {"model.network": network, "data.patch_size": None, "training.steps": 1}
    model = medisent.load(train("unet", blobs, tmp_path, settings))
    assert np.greater_equal(model.settings.data.patch_size, patch).all()
    assert model.segment(ODD_SCAN).array.shape == (37, 21, 3)


def test_such_a_network_enters_a_study(blobs, tmp_path, studies_in_process):
    methods = {"resnet": {"bundle": "sdnet", "model": {"network": SEGRESNET}}}
    (path := tmp_path / "s.yaml").write_text(json.dumps({"methods": methods, "domains": ["b"]}))
    result = medisent.study(path, blobs, tmp_path / "out", QUICK)
    assert (set(result.scores["method"]), result.failures) == ({"resnet"}, {})
    (run,) = (tmp_path / "out/runs/resnet").glob("*/*/*")
    assert any("conv_final" in name for name in weights(run))


def test_a_loss_sees_only_what_is_labelled():
    logits = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    label, loss = torch.arange(128).view(2, 8, 8) % 3, DiceLoss(softmax=True)
    one_hot = torch.nn.functional.one_hot(label).movedim(-1, 1)
    everything = torch.ones(2, 2, dtype=torch.bool)
    found = on_partial_labels(loss, logits.softmax(1), label, everything)
    torch.testing.assert_close(found, loss(logits, one_hot))
    label[:, 0], label[label == 2] = -1, 0
    first_only = torch.tensor([[True, False]] * 2)
    on_partial_labels(loss, logits.softmax(1), label, first_only).backward()
    assert logits.grad[:, :, 0].abs().max() < 1e-9 < logits.grad[:, :, 1].abs().min()
    swapped = logits[:, [2, 1, 0]].softmax(1)  # the unlabelled class is as good as background
    torch.testing.assert_close(
        *(on_partial_labels(loss, p, label, first_only) for p in (swapped, logits.softmax(1)))
    )


def test_a_transform_that_is_not_random_prepares_scans_at_inference_too(blobs, tmp_path):
    transforms = [
        {"_target_": "NormalizeIntensityd", "keys": "image"},
        {"_target_": "RandShiftIntensityd", "keys": "image", "offsets": [5, 6], "prob": 1},
        {"_target_": "torchio.RandomFlip"},
    ]
    model = medisent.load(train("unet", blobs, tmp_path, {"data.transforms": transforms}))
    image = model.prepare([ODD_SCAN])["image"]
    assert (float(image.mean()), float(image.std())) == pytest.approx((0, 1), abs=0.01)


def test_random_transforms_follow_the_seed(blobs, tmp_path):
    both = {"keys": ["image", "label"], "mode": ["bilinear", "nearest"]}
    moves = [{"_target_": "RandRotated", "range_x": 1, "prob": 1, **both}]
    runs = [
        train("unet", blobs, tmp_path / str(n), {"data.transforms": transforms, "model.widths": 4})
        for n, transforms in enumerate([moves, moves, []])
    ]
    first, again, plain = (provenance(run)["weights_sha256"] for run in runs)
    assert first == again != plain


def transform(name, **arguments):
    return {"data.transforms": [{"_target_": name, "keys": ["image", "label"], **arguments}]}


@pytest.mark.parametrize(
    ("bundle", "settings", "words"),
    [
        ("munit", {"model.network": SEGRESNET}, "takes no model.network"),
        ("vae", {"training.loss": "DiceLoss"}, "takes no training.loss"),
        ("unet", {"model.network": "SegResNett"}, "MONAI has no 'SegResNett'"),
        ("unet", {"model.network": SEGRESNET | {"widht": 3}}, "cannot be built.*widht"),
        ("unet", {"model.network": SEGRESNET | {"out_channels": 2}}, "this run needs 3"),
        ("unet", {"model.network": SEGRESNET, "model.widths": [8]}, "widths is for the U-Net"),
        ("unet", {"model.network": SEGRESNET, "data.patch_size": 25}, "cannot segment a patch"),
        ("unet", {"model.network": "torch.nn.Identity"}, "a map for each class"),
        ("unet", {"model.network": SEGRESNET | {"act": "$print(1)"}}, "cannot store"),
        ("unet", {"training.loss": {"_target_": "DiceLoss", "sigmoid": True}}, "softmax"),
        ("unet", {"training.loss": {"_target_": "DiceLoss", "weight": [1] * 9}}, "3 channels"),
        ("unet", transform("Spacingd", pixdim=[1, 1, 1]), "by its plan"),
        ("unet", transform("RandSpatialCropd", roi_size=8), "changes the size"),
        ("unet", transform("RandRotated", range_x=1), "blends the label"),
        ("unet", transform("ShiftIntensityd", offset=1), "changes the label"),
        ("unet", transform("RandFlipd", keys="img"), "keys `image` and `label`"),
        ("unet", transform("ScaleIntensityRanged", keys="image", a_min=0, a_max=99), "flattens"),
        ("unet", transform("SaveImaged"), "--trust"),
        ("unet", {"model.network": "os.system"}, "--trust"),
        ("unet", {"model.network": "monai.utils.module.os.system"}, "--trust"),
        ("unet", {"model.network": {"_target_": "FlexibleUNet", "pretrained": 1}}, "--trust"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    blobs, tmp_path, bundle, settings, words
):
    with pytest.raises(MedisentError, match=words):
        train(bundle, blobs, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_class_of_ones_own_is_not_even_imported_without_trust(blobs, tmp_path, monkeypatch, cli):
    (tmp_path / "my_net.py").write_text(
        "import torch\nclass Net(torch.nn.Conv2d):\n"
        "    def __init__(self, in_channels, out_channels):\n"
        "        super().__init__(in_channels, out_channels, 1)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    run = train("unet", blobs, tmp_path / "run", {"model.network": "my_net.Net"}, trust=True)
    del sys.modules["my_net"]
    for words in (
        ["segment", blobs, "--model", run],
        ["evaluate", blobs, "--model", run],
        ["export", run, "--format", "torchscript"],
        ["train", run, blobs, "--set", "training.steps=1"],
    ):
        code, said = cli(*words, "-o", tmp_path / words[0])
        assert (code, "add --trust" in said, "my_net" in sys.modules) == (2, True, False)
        assert cli(*words, "-o", tmp_path / words[0], "--trust")[0] == 0
        del sys.modules["my_net"]
