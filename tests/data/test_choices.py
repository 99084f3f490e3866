"""What is planned from the voxels and labels, on bodies whose truth is known."""

import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch

import medisent
from medisent import MedisentError, Volume
from medisent.catalogue.bundles import find_bundle
from medisent.catalogue.settings import check_settings, nest
from medisent.catalogue.shorthands import value_of
from medisent.data.grid import NetworkGrid
from medisent.data.manifests.manifest import read_manifest
from medisent.data.planning.structures import describe_structures
from medisent.data.units import units_of
from medisent.inference.transforms import ToMaskd
from medisent.metrics.segmentation import dice
from medisent.networks.inference import LogitsInferer
from medisent.runs.preparation import Request
from tests.bodies import AFFINE, SHAPE, as_ct, as_mr, disc, kidneys, lesion, write_bodies
from tests.dicom_files import export, images
from tests.helpers import TINY, oblique, read_rows, save, write_rows

FRENCH = "rein_droit=1 rein_gauche=2"
#: The network is small, to be quick. All else is planned.
SHORT = {"model.widths": [8, 16, 16], "training.steps": 200, "training.learning_rate": 0.01}
UNSEEN = np.random.default_rng(99)


def planned(manifest, bundle="unet", **given):
    bundle = find_bundle(bundle)
    layer = nest({key.replace("__", "."): value for key, value in given.items()})
    request = Request.of(bundle, check_settings(bundle).values(), [layer])
    return request.prepare(read_manifest(manifest)).settings


def test_a_structure_has_the_measures_of_its_geometry():
    x, y, _ = np.indices((100, 80, 2))
    radius = np.hypot(x - 69.5, y - 39.5)
    label = (radius < 20) * 1 + (radius < 14)
    found = describe_structures(label, ["ring", "core"], [np.ones(x.shape)], (0.5, 0.5, 4))
    ring, core = found["ring"], found["core"]
    assert (ring.thickness_mm, core.thickness_mm) == pytest.approx((3, 7), rel=0.03)
    assert core.volume_ml == pytest.approx(np.pi * 7**2 * 8 / 1000, rel=0.02)
    assert [*core.centre_mm, core.one_sided] == pytest.approx([10, 0, 0, 1])
    assert (core.neighbours, ring.neighbours["core"]) == ({"ring": 1}, pytest.approx(14 / 34))


@pytest.mark.parametrize(
    ("draw", "classes", "free"),
    [
        (kidneys, FRENCH, False),
        (kidneys, "", False),
        (kidneys, "niere=1 background=2", False),
        (kidneys, "kidney=1+2", True),
        (lesion, "lesion_left=1", True),
    ],
)
def test_mirroring_follows_where_labels_lie_and_not_their_names(tmp_path, draw, classes, free):
    _, model, data, _, parts = planned(write_bodies(tmp_path, draw, classes=classes))
    assert (data.mirror, model.flips) == (free, free)
    assert value_of(parts, "rotation_degrees") == (180 if free else 15)


def test_sided_classes_are_learnt_in_any_language(tmp_path):
    manifest = write_bodies(tmp_path, kidneys, classes=FRENCH)
    model = medisent.load(medisent.train("unet", manifest, tmp_path / "run", overrides=SHORT))
    label = kidneys(random := np.random.default_rng(99))
    mask = model.segment(Volume(as_mr(label, random), AFFINE)).array
    assert min(dice(mask == value, label == value) for value in (1, 2)) > 0.85


def test_faint_ct_lesions_are_found_with_any_padding_and_a_second_one_is_kept(tmp_path):
    manifest = write_bodies(tmp_path, lesion, as_ct, classes="lesion=1")
    model = medisent.load(medisent.train("unet", manifest, tmp_path / "run", overrides=SHORT))
    first, second = disc(14, 20), disc(33, 22, 4)
    for padding in (-3024, -2048, -1000):
        scan = Volume(as_ct(first | second, np.random.default_rng(99), padding), AFFINE)
        mask = model.segment(scan)
        assert dice(mask.array > 0, first | second) > 0.85
        assert (mask.array[second].mean() > 0.8, mask.flags) == (True, ())


@pytest.mark.parametrize("padding", [-3024, -2000, -1024, 0])
def test_ct_is_known_by_its_voxels_and_its_window_fits_the_labels(tmp_path, padding):
    _, _, data, _, parts = planned(write_bodies(tmp_path, lesion, partial(as_ct, padding=padding)))
    assert data.normalisation == "window"
    assert (value_of(parts, "gin"), value_of(parts, "artefacts")) == (None, {})
    assert 0 < data.window[0] < 40 < 65 < data.window[1] < 110


def test_ct_is_known_by_its_header_or_manifest_and_signed_mr_is_not_taken_for_it(tmp_path):
    noise = np.random.default_rng(0).normal(0, 700, SHAPE).astype(np.int16)
    names = "", "CT venous", "pet", "t2"
    kinds = [units_of(Volume(noise, AFFINE, modality=name)).kind for name in names]
    assert kinds == ["", "CT", "PET", "MR"]
    files = images(np.abs(noise), oblique())
    for file in files:
        file.Modality = "CT"
    assert units_of(medisent.read_volume(export(tmp_path, files)))[:2] == ("CT", "their headers")


def test_a_pet_channel_keeps_its_units_beside_mr(tmp_path):
    mr = read_rows(write_bodies(tmp_path / "mr", lesion, modality="t1"))
    pet = read_rows(write_bodies(tmp_path / "pet", lesion, modality="pet"))
    data = planned(write_rows(tmp_path / "m.csv", mr + pet), data__channels="t1,pet").data
    scan = Volume(as_mr(disc(20, 20), UNSEEN), AFFINE)
    grid, half = NetworkGrid.of(scan, data.spacing_mm), Volume(scan.array / 2, AFFINE)
    whole, halved = (grid.image([volume] * 2, data) for volume in (scan, half))
    torch.testing.assert_close(halved, torch.stack([whole[0], whole[1] / 2]))


def test_cubic_voxels_are_learnt_in_3d_and_thin_classes_at_full_resolution(tmp_path):
    def tall(radius):
        return lambda _: np.repeat(disc(23.5, 20, radius), 5, axis=2).astype(int)

    def render(label, random):
        return 100 * label + random.uniform(0, 50, label.shape)

    found = []
    for name, radius, across in (("a", 8, 1.2), ("b", 2, 1.2), ("c", 8, 4)):
        affine = np.diag([1, 1, across, 1])
        manifest = write_bodies(tmp_path / name, tall(radius), render, count=2, affine=affine)
        found.append(((model := planned(manifest).model).spatial_dims, model.stem_stride))
    assert found == [(3, 2), (3, 1), (2, 2)]
    assert planned(tmp_path / "a/manifest.csv", data__patch_size="32,32").model.spatial_dims == 2


@pytest.mark.parametrize(
    ("gap", "given", "dims", "levels"),
    [
        (8, {"training__minutes": 2}, 3, 3),
        (30, {"training__minutes": 2}, 2, 3),
        (30, {}, 3, 4),
        (30, {"model__spatial_dims": 2}, 2, 4),
        (30, {"data__spacing_mm": "1,1"}, 2, 4),
    ],
)
def test_thin_classes_far_apart_need_a_long_budget_for_3d(tmp_path, gap, given, dims, levels):
    def draw(_):
        return np.repeat(disc(8, 20, 2) + 2 * disc(8 + gap, 20, 2), 5, axis=2)

    def render(label, random):
        return 100 * label + random.uniform(0, 50, label.shape)

    manifest = write_bodies(tmp_path, draw, render, count=2, affine=np.eye(4))
    model, data = (settings := planned(manifest, **given)).model, settings.data
    assert (model.spatial_dims, len(model.widths)) == (dims, levels)
    assert len(data.patch_size) == len(data.spacing_mm) == len(model.window) == dims


@pytest.mark.parametrize(
    ("slices", "modality", "gin"),
    [(1, "fundus", None), (1, "", None), (1, "t1", 0.1), (2, "", 0.1)],
)
def test_photographs_get_noise_but_no_changes_of_mr_contrast(tmp_path, slices, modality, gin):
    def draw(_):
        return disc(20, 20)[..., :slices].astype(int)

    def render(label, random):
        return 100 * label + random.uniform(0, 50, label.shape)

    parts = planned(write_bodies(tmp_path, draw, render, count=2, modality=modality)).parts
    assert (value_of(parts, "gin"), bool(value_of(parts, "artefacts"))) == (gin, bool(gin))
    assert value_of(parts, "noise") == 0.03


def test_a_structure_that_no_patch_would_hold_gets_a_coarser_grid(tmp_path):
    def draw(_):
        x, y, _ = np.indices((400, 400, 1))
        return (np.hypot(x - 200, y - 200) < 160).astype(int)

    def render(label, random):
        return 100 * label + random.uniform(0, 50, label.shape)

    data = planned(write_bodies(tmp_path, draw, render, count=2, affine=np.eye(4))).data
    assert data.spacing_mm[0] * data.patch_size[0] == pytest.approx(320, rel=0.02)


def test_only_organs_lose_far_and_uncertain_pieces_and_the_mask_says_so(tmp_path):
    def draw(random):
        anywhere = disc(random.uniform(8, 40), random.choice([6, 33]), random.uniform(1.5, 3))
        return np.where(anywhere, 3, kidneys(random))

    manifest = write_bodies(tmp_path, draw, classes=f"{FRENCH} kyste=3")
    model = medisent.load(medisent.train("unet", manifest, tmp_path / "run", overrides=TINY))
    assert model.options.organs == ["rein_droit", "rein_gauche"]
    kept = disc(34, 20) + disc(34, 28, 1.5) + 3 * (disc(8, 8, 2) | disc(40, 5, 2))
    kept += disc(20, 20, 3)  # far too, but the network is confident of it
    drawn = torch.from_numpy(kept + (stray := disc(8, 33, 2)))
    sureness = torch.from_numpy(np.where(stray, 2.0, 20.0)).float()
    logits = sureness * torch.nn.functional.one_hot(drawn, 4).movedim(3, 0)[None]
    model.inferer = LogitsInferer(lambda *_: logits, by_slice=False)
    mask = model.segment(Volume(as_mr(kept, UNSEEN), AFFINE))
    np.testing.assert_array_equal(mask.array, kept)
    assert mask.checks["removed_ml"] == pytest.approx(stray.sum() * 0.072)
    assert mask.flags[0].startswith("Removed pieces: post-processing took 2.59 mL")
    stored = json.loads((tmp_path / "run/configs/inference.json").read_text())
    assert ToMaskd(organs=stored["model"]["organs"], classes=stored["data"]["classes"]).organs == [
        1,
        2,
    ]


def test_an_lv_is_a_heart_only_where_the_data_show_one(tmp_path, blobs, cli):
    assert (planned(blobs).model.cardiac, planned(blobs).model.largest_component) == (True, True)
    brains = write_bodies(tmp_path, kidneys, classes="rv=1 lv=2", modality="t1", count=2)
    run = medisent.train("unet", brains, tmp_path / "run", overrides=TINY)
    assert cli("segment", tmp_path / "0.nii", "--model", run, "-o", tmp_path / "out")[0] == 0
    assert [path.name for path in (tmp_path / "out").glob("*.csv")] == ["volumes.csv"]
    with pytest.raises(MedisentError, match="needs a class called lv"):
        planned(write_bodies(tmp_path, lesion, count=2), model__cardiac=True)


def test_a_heart_keeps_one_piece_of_each_ventricle_but_every_scar(blobs, tmp_path):
    assert planned(blobs).model.each_class
    rows = [row | {"classes": "scar=1 lv=2", "modality": "cine"} for row in read_rows(blobs)]
    model = planned(write_rows(tmp_path / "scars.csv", rows)).model
    assert (model.largest_component, model.each_class) == (True, False)


@pytest.mark.parametrize(
    ("cells", "is_cine"),
    [
        ({"modality": "lge"}, False),
        ({"modality": "t1_map", "phase": "ED"}, False),
        ({"classes": "myo=1 lv=2 infarct=3"}, False),
        ({"classes": "myo=1 lv=2 infarct=3", "phase": "ED"}, True),
    ],
)
def test_only_a_cine_gets_cardiac_measures_and_is_cut_to_one_piece(blobs, tmp_path, cells, is_cine):
    rows = [row | cells for row in read_rows(blobs)]
    if "classes" in cells:
        label = medisent.read_volume(rows[0]["label"])
        scarred = np.where(
            (label.array == 1) & (np.indices(label.array.shape)[0] > 20), 3, label.array
        )
        rows[0]["label"] = save(tmp_path / "scar.nii", scarred, label.affine)
    manifest = write_rows(tmp_path / "m.csv", rows)
    tuned = planned(manifest, training__start_from="cardiac_cine", bundle="sdnet").model
    for model in (planned(manifest).model, tuned):
        assert (model.cardiac, model.largest_component) == (is_cine, is_cine)


def test_a_dicom_scan_with_an_inversion_pulse_is_no_cine(blobs, tmp_path):
    row = read_rows(blobs)[0]
    scan = medisent.read_volume(row["image"])
    row["image"] = export(tmp_path / "lge", images(scan.array, scan.affine, InversionTime=300))
    assert not planned(write_rows(tmp_path / "m.csv", [row])).model.cardiac


@pytest.mark.parametrize(
    ("classes", "radius", "free"),
    [("a=1 b=2", 4.5, False), ("a=1 b=2", 9, True), ("femur_l=1 femur_r=2", 9, False)],
)
def test_classes_that_may_be_two_sides_are_not_mirrored_with_one_in_each_scan(
    tmp_path, classes, radius, free
):
    sides = itertools.cycle([disc(23.5, 20).astype(int), 2 * disc(23.5, 20, radius)])
    assert (
        planned(write_bodies(tmp_path, lambda _: next(sides), classes=classes)).data.mirror == free
    )


def test_labels_that_a_run_may_not_use_do_not_shape_its_plan(tmp_path):
    rows = read_rows(write_bodies(tmp_path, lesion, as_ct))
    before = planned(manifest := write_rows(tmp_path / "m.csv", rows), data__labelled=["0", "1"])
    for row in rows[2:]:
        save(tmp_path / row["label"], disc(23.5, 5, 2).astype(np.uint8), AFFINE)
    assert planned(manifest, data__labelled=["0", "1"]) == before


def test_the_plan_is_printed_with_reasons_and_a_users_setting_wins(cli, tmp_path):
    manifest = write_bodies(tmp_path, kidneys, as_ct, classes=FRENCH, count=2)
    files = set(tmp_path.iterdir())
    given = "--set", "data.normalisation=ZScore", "--set", "training.steps=1"
    code, text = cli("plan", manifest, "--bundle", "sdnet", *given)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert (code, set(tmp_path.iterdir())) == (0, files)
    assert "data.normalisation = zscore given" in lines
    assert (
        "data.mirror = false rein_droit and rein_gauche look alike, and differ by their side"
        in lines
    )
    trained = cli("train", "sdnet", manifest, "-o", tmp_path / "run", *given)
    assert text.partition(": ")[2] in trained[1]
