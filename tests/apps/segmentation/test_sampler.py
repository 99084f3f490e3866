import numpy as np
import pytest
import torch
from hypothesis import given

from medisent import MedisentError, MedisentWarning
from medisent.apps.segmentation.batch import Streams
from medisent.apps.segmentation.sampler import PatchSampler
from medisent.catalogue.bundles import AUGMENTATION, find_bundle
from medisent.catalogue.settings import check_settings
from medisent.catalogue.shorthands import settled
from medisent.components import build
from medisent.data.augmentation import Augmentation, RandGain, RandGamma, RandWarp
from medisent.data.augmentation.appearance import apply_gamma
from medisent.data.augmentation.warps import warp
from medisent.data.cache import Case, cache_rows
from medisent.data.cutting import Cutter, cut
from medisent.data.manifests.manifest import read_manifest
from medisent.data.planning.plan import make_plan
from medisent.data.settings import DataSettings
from tests.helpers import blob, oblique, ramp, read_rows, save, seeds, write_blobs, write_rows

CPU, WARP = torch.device("cpu"), RandWarp(rotation_degrees=180, zoom=1.4)


def plan_of(manifest, dims=2, **data):
    return make_plan(read_manifest(manifest), DataSettings(**data), spatial_dims=dims, seed=0)


def patches_of(plan, folder, streams=Streams(), styles=()):  # noqa: B008
    cases = cache_rows(plan.training, plan, folder / "cache")
    return PatchSampler(
        cases, Augmentation([WARP, *styles], plan.data), batch_size=16, streams=streams
    )


def test_defaults_come_from_the_manifest(blobs):
    flat, solid = plan_of(blobs).data, plan_of(blobs, 3).data
    assert (flat.classes, flat.spacing_mm, flat.mirror) == (["myo", "lv"], [1.5, 1.5], True)
    assert (solid.spacing_mm, solid.patch_size, solid.mirror) == ([1.5, 1.5, 6], [32, 32, 8], False)


def test_test_rows_are_never_opened_and_change_nothing(tmp_path):
    manifest = write_blobs(tmp_path)
    before = plan_of(manifest)
    for name in ("s5.nii.gz", "s6_gt.nii.gz"):
        (tmp_path / name).write_text("unreadable")
    after = plan_of(manifest)
    assert (after.digest, after.data) == (before.digest, before.data)


def test_marking_a_scan_healthy_changes_what_a_run_may_resume_on(blobs, tmp_path):
    def digest(value):
        rows = [row | {"healthy": value} for row in read_rows(blobs)]
        return plan_of(write_rows(tmp_path / "m.csv", rows)).digest

    assert plan_of(blobs).digest == digest("no") != digest("yes")


def test_one_image_in_training_and_validation_does_not_validate(blobs, tmp_path):
    rows = read_rows(blobs)
    rows[4] |= {key: rows[0][key] for key in ("image", "label")}
    with pytest.warns(MedisentWarning, match="identical"):
        assert plan_of(write_rows(tmp_path / "m.csv", rows)).validation == []


def test_a_frame_counted_from_one_is_caught(tmp_path):
    image, label = (np.stack([a, a, a], -1) for a in blob(0))
    row = {"subject": 1, "image": save(tmp_path / "a.nii", image)}
    row["label"] = save(tmp_path / "b.nii", label * np.uint8([1, 0, 0]))
    for frame, words in ((1, r"has labels at \[0\]"), (3, "no frame 3"), ("", "has 3 frames")):
        with pytest.raises(MedisentError, match=f"row 2.*{words}"):
            plan_of(write_rows(tmp_path / "m.csv", [row | {"frame": frame}]))


@pytest.mark.parametrize("dims", [2, 3])
def test_augmented_images_and_labels_stay_aligned(blobs, tmp_path, dims):
    patches = patches_of(plan_of(blobs, dims), tmp_path)
    batch = patches.draw(np.random.default_rng(0), CPU)
    image, label = batch.image[:, 0], batch.label
    assert label.shape == (16, *patches.data.patch_size)
    assert (image[label == 2] > 0.65).float().mean() > 0.98
    assert (image[label == 0] < 0.4).float().mean() > 0.99


def test_classes_match_by_name_and_unlabelled_rows_stay_so(blobs, tmp_path):
    rows = read_rows(blobs)[:4]
    for seed, classes, values in ((1, "lv=1 myo=2", [0, 2, 1]), (2, "lv=7 ignore=9", [0, 9, 7])):
        label = np.uint8(values)[blob(seed)[1]]
        path = save(tmp_path / f"{seed}.nii", label, oblique((1.5, 1.5, 6.0), seed))
        rows[seed] |= {"label": path, "classes": classes}
    rows[3]["label"] = ""
    plan = plan_of(write_rows(tmp_path / "m.csv", rows))
    patches = patches_of(plan, tmp_path, Streams(unlabelled=3, restyled=2))
    batch = patches.draw(np.random.default_rng(0), CPU)
    assert (batch.unlabelled, len(batch.image), len(batch.restyled)) == (3, 19, 5)
    assert (batch.label[:3] == -1).all()
    assert {tuple(row) for row in batch.annotated.tolist()} == {(0, 0), (1, 1), (0, 1)}
    assert batch.image[:, 0][batch.label == 2].min() > 0.5
    partial = batch.annotated.sum(1) == 1
    assert batch.label[partial].unique().tolist() == [-1, 0, 2]


def test_the_restyled_copy_differs_in_appearance_alone(blobs, tmp_path):
    styles = RandGamma(gamma=1.8), RandGain(gain=2)
    patches = patches_of(plan_of(blobs), tmp_path, Streams(restyled=4), styles)
    batch = patches.draw(np.random.default_rng(0), CPU)
    for image, copy in zip(batch.image.flatten(1), batch.restyled.flatten(1), strict=False):
        assert not torch.allclose(image, copy, atol=1e-3)
        assert copy[image.argsort()].diff().min() > -1e-5


def test_the_cache_is_reused_until_the_preparation_changes(blobs, tmp_path):
    def stamps(**data):
        patches_of(plan_of(blobs, **data), tmp_path)
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}

    first = stamps()
    assert stamps(mirror=False) == first
    assert len(stamps(normalisation="zscore")) == 2 * len(first)


@given(seed=seeds)
def test_rotations_are_rigid_in_mm(seed):
    spacing = np.random.default_rng(seed).uniform(0.8, 3, 3)
    data = DataSettings(spacing_mm=list(spacing), mirror=True)
    (matrix,) = RandWarp(rotation_degrees=90).matrices(1, data, np.random.default_rng(seed))
    in_mm = spacing[:, None] * matrix / spacing
    np.testing.assert_allclose(in_mm @ in_mm.T, np.eye(3), atol=1e-9)


def test_a_quarter_turn_of_an_oblong_patch_equals_numpys():
    crop = torch.tensor(ramp((1, 8, 10)))
    image, label = warp(crop[:, None].float(), crop, torch.tensor([[[0.0, 1], [-1, 0]]]), (6, 4))
    expected = np.rot90(crop[0, 2:6, 2:8].numpy())
    np.testing.assert_allclose(image[0, 0], expected, atol=1e-4)
    np.testing.assert_array_equal(label[0], expected)


@given(seed=seeds)
def test_cutting_equals_slicing_a_padded_array(seed):
    x, y, z = centre = np.random.default_rng(seed).integers(-5, 10, 3)
    expected = np.pad(ramp(), 10)[x + 8 : x + 12, y + 9 : y + 12, z + 7 : z + 13]
    np.testing.assert_array_equal(cut(ramp(), centre, (4, 3, 6)), expected)


@pytest.mark.parametrize("points", [[[15, 10, 16]], []], ids=["structure", "empty label"])
def test_background_patches_cover_a_labelled_scans_corners_as_often_as_its_middle(tmp_path, points):
    data = DataSettings(patch_size=[8, 8, 12], foreground=0)
    case = Case(tmp_path, (1, 30, 20, 32), 1, np.array(points), (True,), "", "")
    cutter, random = Cutter([case], Augmentation([WARP], data)), np.random.default_rng(0)
    voxels = np.arange(1, 30 * 20 * 32 + 1).reshape(case.shape[1:])
    patches = [cut(voxels, cutter.centre(case, random), data.patch_size) for _ in range(10_000)]
    visits = np.bincount(np.ravel(patches))[voxels]
    assert visits.min() > 0.7 * visits[15, 10, 16]


def test_gamma_is_a_power_within_the_unit_range():
    image = torch.rand(2, 1, 4, 4) * 0.8
    torch.testing.assert_close(apply_gamma(image, 1.5), image**1.5)


def artefact(name, spacing_mm):
    parts = check_settings(find_bundle("unet"), {"data": {"artefacts": {name: 1}}}).parts
    entries = build(settled(parts, {})[AUGMENTATION], AUGMENTATION)
    made = Augmentation(entries, DataSettings(spacing_mm=spacing_mm))
    return lambda image, label, random: made.on_crop(image, label, made.draw(random))


@pytest.mark.parametrize("shape", [(24, 20), (24, 20, 6)])
@pytest.mark.parametrize("name", ["bias_field", "ghosting", "motion", "spike", "RandomNoise"])
def test_artefacts_change_the_image_alone_and_follow_the_seed(name, shape):
    image, label = torch.rand(2, *shape), torch.randint(-1, 3, shape, dtype=torch.int16)
    artefacts, state = artefact(name, [1.5] * len(shape)), torch.get_rng_state()
    first, again, other = (artefacts(image, label, np.random.default_rng(s)) for s in (0, 0, 1))
    assert torch.equal(first[1], label)
    assert torch.equal(first[0], again[0])
    assert not torch.equal(first[0], other[0])
    assert torch.equal(state, torch.get_rng_state())


def test_a_spatial_torchio_transform_moves_the_label_too_and_invents_no_value():
    label = torch.tensor(blob(0, (32, 28, 16))[1] * 2, dtype=torch.int16)
    move = artefact("RandomAffine", [1, 1, 2])
    image, moved = move(label[None].float(), label, np.random.default_rng(0))
    assert moved.unique().tolist() == [0, 2, 4]
    assert (image[0] - moved).abs().mean() < (image[0] - label).abs().mean() / 2


def test_patches_that_are_not_warped_keep_their_voxels():
    data = DataSettings(spacing_mm=[1, 1], mirror=True)
    warps = RandWarp(rotation_degrees=180, prob=0.3).matrices(2000, data, np.random.default_rng(0))
    whole_voxels = np.isclose(warps, warps.round()).all((1, 2))
    assert whole_voxels.mean() == pytest.approx(0.7, abs=0.03)
    assert len(np.unique(warps[whole_voxels].round() + 0, axis=0)) == 8  # a square's symmetries
