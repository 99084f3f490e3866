"""The `dafnet` bundle, on scans whose cavity shows only in a second, shifted modality."""

import shutil

import numpy as np
import pytest
import torch

import medisent
from medisent.fields import warp
from medisent.metrics.segmentation import dice
from medisent.networks.aligner import Aligner, believable
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401
from tests.helpers import TINY, read_rows, save, write_rows

AFFINE = np.diag([1.5, 1.5, 6, 1])
SMALL = TINY | {"data.patch_size": 32, "data.gin": 0, "data.elastic": 0, "data.zoom": 1}
SMALL |= {"data.rotation_degrees": 0, "model.largest_component": False, "model.flips": False}


def pair(seed):
    """Both show the disc. In `b`, all is elsewhere."""
    random, (x, y, _) = np.random.default_rng(seed), np.indices((32, 32, 3))
    centre, shift = random.uniform(14, 18, 2), random.choice([-3, 3], 2)
    spot = random.uniform(-3, 3, 2)

    def label(at):
        disc = np.hypot(x - at[0], y - at[1]) < 10
        return disc.astype("u1") + (np.hypot(x - at[0] - spot[0], y - at[1] - spot[1]) < 4)

    images = np.choose(label(centre), (0.1, 1, 1)), np.choose(label(centre + shift), (0.1, 0.5, 1))
    return *((image + random.normal(0, 0.02, x.shape)).astype("f4") for image in images), label(
        centre
    )


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("fusion"), []
    for seed in range(24):
        *images, label = pair(seed)
        row = {
            "subject": seed,
            "split": "train" if seed < 20 else "test",
            "classes": "disc=1 spot=2",
        }
        row["label"] = save(folder / f"{seed}_gt.nii", label, AFFINE)
        for name, image in zip("ab", images, strict=True):
            rows.append(
                row | {"modality": name, "image": save(folder / f"{seed}{name}.nii", image, AFFINE)}
            )
    return write_rows(folder / "manifest.csv", rows)


@pytest.fixture(scope="module")
def trained(manifest, tmp_path_factory):
    given = SMALL | {"training.steps": 250, "training.learning_rate": 0.01, "training.keep": "last"}
    return medisent.train("dafnet", manifest, tmp_path_factory.mktemp("dafnet"), None, given)


def test_the_aligner_undoes_a_shift():
    x, y = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    moving, fixed = (
        (torch.hypot(x - a, y - b) < 8).float()[None, None] for a, b in ((19.0, 14.0), (16.0, 16.0))
    )
    assert (
        dice(warp(moving, Aligner()(moving, fixed, [1, 1])).numpy() > 0.5, fixed.numpy() > 0) > 0.95
    )


def test_a_shift_is_believed_as_far_as_the_masks_agree_after_it():
    x, y = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    fixed, same, speck = (
        (torch.hypot(x - at, y - 16.0) < radius).float()[None, None]
        for at, radius in ((14, 6), (18, 6), (18, 2))
    )
    field = torch.tensor([4.0, 0]).view(1, 2, 1, 1).expand(1, 2, 32, 32)
    shares = [believable(field, moving, fixed, [3, 3])[0, 0, 0, 0] / 4 for moving in (same, speck)]
    assert shares[0] > 0.75 > 0.4 > shares[1]


def test_without_alignment_the_second_modality_misleads(manifest, trained):
    def spot(model):
        return medisent.evaluate(manifest, model).scores.query("`class` == 'spot'")["dice"].mean()

    aligned = spot(model := medisent.load(trained))
    model.network.aligner = None
    assert aligned > max(0.7, spot(model) + 0.15)


def test_either_modality_alone_is_segmented_on_its_own_grid(manifest, trained, cli, tmp_path):
    _, second, label = pair(23)
    for name, disc in (("a", label > 0), ("b", second > 0.3)):
        given = manifest.with_name(f"23{name}.nii"), "--model", trained, "-o", tmp_path / name
        assert cli("segment", *given, "--modality", name, "--no-report")[0] == 0
        assert (
            dice(medisent.read_volume(tmp_path / name / f"23{name}.nii.gz").array > 0, disc) > 0.9
        )
    code, text = cli(
        "segment", shutil.copy(given[0], tmp_path / "x.nii"), *given[1:-1], tmp_path / "x"
    )
    assert (code, "modality" in text) == (2, True)
    only = write_rows(
        tmp_path / "m.csv", [row for row in read_rows(manifest) if row["modality"] == "a"]
    )
    assert medisent.evaluate(only, trained).scores.query("`class` == 'disc'")["dice"].mean() > 0.9


def test_the_bundle_gives_the_mask_of_the_api(manifest, trained, tmp_path):
    given = {"bundle_root": str(trained), "manifest": str(manifest), "output_dir": str(tmp_path)}
    bundle_run(trained / "configs/inference.json", **given)
    mask = medisent.load(trained).segment({n: manifest.with_name(f"23{n}.nii") for n in "ab"})
    np.testing.assert_array_equal(medisent.read_volume(tmp_path / "23a.nii.gz").array, mask.array)
