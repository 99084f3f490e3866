import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import medisent
from medisent import MedisentError, Volume, limits
from medisent.catalogue.bundles import find_bundle
from medisent.catalogue.settings import check_settings
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401
from tests.helpers import provenance, read_rows, reorder, write_rows
from tests.modalities import REGISTRATION, centred, inverted_pair, marble, points, write_pairs

SLICES = {"shape": (40, 36, 3), "in_plane": True}
LEARNT = REGISTRATION | {"data.source": "a", "model.translator_share": 0.2}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"), **SLICES)


@pytest.fixture(scope="module")
def registration(manifest):
    settings = LEARNT | {"training.steps": 250}
    return medisent.train("registration", manifest, manifest.with_name("run"), overrides=settings)


@pytest.fixture(scope="module")
def registrar(registration):
    return medisent.load(registration, "cpu")


def error_mm(field, truth):
    """The mean distance, away from the edges, beyond which a point has no match."""
    inner = tuple(slice(n // 6, n - n // 6) for n in truth.shape[:3])
    return np.linalg.norm(field - truth, axis=-1)[inner].mean()


def test_a_3d_phantom_of_inverted_contrast_recovers_its_warp_in_mm(tmp_path):
    settings = LEARNT | {
        "model.spatial_dims": 3,
        "model.diffeomorphic": True,
        "model.translated": 1,
        "data.patch_size": [24, 24, 12],
        "training.steps": 80,
    }
    run = medisent.train("registration", write_pairs(tmp_path), tmp_path / "r", overrides=settings)
    _, fixed, truth = inverted_pair(50)
    affine = centred((44, 40, 36), (2.0, 2.2, 2.4), turn=7)
    moving = Volume(marble(points((44, 40, 36), affine), 50), affine)
    result = medisent.load(run).register(moving=moving, fixed=fixed)
    before, after = error_mm(0, truth), error_mm(result.displacement_mm, truth)
    print(f"{before:.2f} mm before, {after:.2f} mm after")
    assert after < 1 < 3 < before
    assert result.folded_share == 0
    assert np.corrcoef(result.warped.array.ravel(), fixed.array.ravel())[0, 1] < -0.9


def test_slices_come_back(registrar):
    moving, fixed, truth = inverted_pair(51, **SLICES)
    found = registrar.register(moving, fixed).displacement_mm
    assert error_mm(found, truth) < 0.25 * error_mm(0, truth)


def test_by_default_it_starts_from_no_model_and_so_reaches_far(registration):
    assert check_settings(find_bundle("registration")).model.start == "deformable"
    moving, fixed, truth = inverted_pair(52)
    affine = moving.affine + np.outer([14, 0, 0, 0], [0, 0, 0, 1])
    moving, truth = replace(moving, affine=affine), truth + np.array([14, 0, 0])
    models = (
        medisent.load(registration, overrides={"model.start": s}) for s in ("deformable", "headers")
    )
    started, alone = (error_mm(m.register(moving, fixed).displacement_mm, truth) for m in models)
    assert started < 0.1 + error_mm(medisent.register(moving, fixed).displacement_mm, truth) < alone


def test_the_learnt_code_shows_no_edge_where_a_scan_is_padded(registrar):
    scan = inverted_pair(51, **SLICES)[0]
    padded = replace(scan, array=np.pad(scan.array + 1, ((8, 8), (8, 8), (0, 0))))
    whole = registrar.content_code(padded, 0)
    code, inner = registrar.content_code(scan, 0), whole[:, 8:-8, 8:-8]
    print(np.corrcoef(code.ravel(), inner.ravel())[0, 1])
    assert np.corrcoef(code.ravel(), inner.ravel())[0, 1] > 0.9


def test_refinement_finishes_what_a_weak_matcher_began(manifest, tmp_path):
    weak = {"training.steps": 5, "model.levels": 1, "model.level_steps": 1}
    run = medisent.train("registration", manifest, tmp_path, overrides=LEARNT | weak)
    moving, fixed, truth = inverted_pair(51, **SLICES)
    models = (medisent.load(run, overrides={"model.refine_steps": n}) for n in (0, 50))
    plain, refined = (error_mm(m.register(moving, fixed).displacement_mm, truth) for m in models)
    assert refined < 0.7 * plain


def test_with_signed_features_inverted_scans_move_apart(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("medisent.networks.matcher.unsigned", lambda features: features)
    settings = LEARNT | {"training.steps": 20}
    model = medisent.load(medisent.train("registration", manifest, tmp_path, overrides=settings))
    moving, fixed, truth = inverted_pair(51, **SLICES)
    assert error_mm(model.register(moving, fixed).displacement_mm, truth) > 0.6 * error_mm(0, truth)


def test_a_scan_does_not_move_against_itself(registrar):
    moving = inverted_pair(52, **SLICES)[0]
    result = registrar.register(moving, moving)
    assert np.abs(result.displacement_mm).max() < 0.01
    np.testing.assert_allclose(result.warped.array[1:-1, 1:-1], moving.array[1:-1, 1:-1], atol=0.1)


def test_a_moving_scan_may_cover_only_a_part_of_the_fixed_one(registrar):
    moving, fixed, truth = inverted_pair(55, **SLICES)
    field = registrar.register(
        replace(moving, array=moving.array[:28, :, :2]), fixed
    ).displacement_mm
    assert error_mm(field[:22, :, :2], truth[:22, :, :2]) < 0.4 * error_mm(0, truth)
    assert np.abs(field[:, :, 2]).max() < 0.01


def test_the_order_of_axes_in_either_file_does_not_matter(registrar):
    moving, fixed, _ = inverted_pair(53, **SLICES)
    plain, turn = registrar.register(moving, fixed).displacement_mm, ((2, 0, 1), (-1, 1, -1))
    turned = registrar.register(
        Volume(*reorder(moving.array, moving.affine, (1, 0, 2), (1, -1, 1))),
        Volume(*reorder(fixed.array, fixed.affine, *turn)),
    )
    np.testing.assert_allclose(
        turned.displacement_mm, reorder(plain, fixed.affine, *turn)[0], atol=0.01
    )


def test_simpleitk_repeats_the_commands_outputs(registration, manifest, cli, tmp_path):
    moving, label, fixed = (manifest.with_name(f"s4_{n}.nii.gz") for n in ("a", "a_gt", "b"))
    command = "register", moving, fixed, "--model", registration, "--label", label, "-o", tmp_path
    assert cli(*command)[0] == 0
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(tmp_path / "displacement.nii.gz"))
    for source, name, kind in [
        (moving, "warped", sitk.sitkLinear),
        (label, "warped_s4_a_gt", sitk.sitkNearestNeighbor),
    ]:
        wanted = sitk.Resample(sitk.ReadImage(source), sitk.ReadImage(fixed), transform, kind)
        found = medisent.read_volume(tmp_path / f"{name}.nii.gz").array
        np.testing.assert_allclose(found, sitk.GetArrayFromImage(wanted).T, atol=0.01)
    assert json.loads((tmp_path / "registration.json").read_text())["mean_mm"] > 1
    assert "The deformation" in (tmp_path / "report.html").read_text()
    code, text = cli(*command)
    assert (code, "exists already" in text) == (2, True)
    code, text = cli("segment", moving, "--model", registration, "-o", tmp_path)
    assert (code, "registration run cannot segment" in text) == (2, True)


def test_the_bundle_registers_and_scores_a_manifests_pairs(
    registration, registrar, manifest, tmp_path
):
    options = {"bundle_root": str(registration), "manifest": str(manifest)}
    for config in ("inference", "evaluate"):
        bundle_run(registration / f"configs/{config}.json", output_dir=str(tmp_path), **options)
    result = registrar.register(*(manifest.with_name(f"s5_{n}.nii.gz") for n in "ab"))
    warped = medisent.read_volume(tmp_path / "s5_a/warped.nii.gz")
    np.testing.assert_array_equal(warped.array, result.warped.array)
    scores = medisent.evaluate(manifest, registrar).scores
    assert [float(row["dice"]) for row in read_rows(tmp_path / "scores.csv")] == list(
        scores["dice"]
    )
    # One class goes from 0.87 to 0.93, so the bound is on the share of the error that remains.
    assert (1 - scores["dice"] < 0.7 * (1 - scores["dice_before"])).all()


@pytest.mark.usefixtures("short_decoders")
def test_its_translator_can_be_explained(registrar, manifest, tmp_path):
    found = medisent.explain(registrar, manifest, tmp_path).scores["translation"]
    assert (found["a"]["dice"], found["b"]["brightness"]) == (None, {})
    assert found["a"]["reconstruction_error"] < 0.2


def test_pairs_that_cannot_be_registered_are_refused(registrar, monkeypatch):
    moving, fixed, _ = inverted_pair(54, **SLICES)
    far = moving.affine.copy()
    far[:3, 3] += 200
    for scan, words in [
        (replace(moving, affine=far), "only 0% .* overlap"),
        (replace(moving, array=np.stack([moving.array] * 2, -1)), "has 2 frames"),
        (replace(moving, array=0 * moving.array), "blank"),
    ]:
        with pytest.raises(MedisentError, match=words):
            registrar.register(scan, fixed)
    with pytest.raises(MedisentError, match="not the image's grid"):
        registrar.register(moving, fixed).warp_label(replace(moving, affine=far))
    monkeypatch.setattr(limits, "MAX_MATCHED_VOXELS", 1000)
    with pytest.raises(MedisentError, match="over the limit"):
        registrar.register(moving, fixed)


def test_the_translator_never_sees_pairs_and_is_then_frozen(manifest, tmp_path):
    """Swapping the subjects of one modality changes the matcher, but not the translator."""
    rows = read_rows(manifest)
    rows[1]["subject"], rows[3]["subject"] = rows[3]["subject"], rows[1]["subject"]
    rows[5]["subject"], rows[7]["subject"] = rows[7]["subject"], rows[5]["subject"]
    for row in rows[:8]:  # so that any two overlap
        volume = medisent.read_volume(row["image"])
        row["image"] = Volume(volume.array, np.eye(4)).save(
            tmp_path / f"{len(list(tmp_path.iterdir()))}.nii"
        )
    same = [row | {"subject": f"s{n // 2}"} for n, row in enumerate(rows)]
    settings = LEARNT | {"training.steps": 10, "training.averaging": 0}
    paired, apart = (
        medisent.train("registration", source, tmp_path / source.stem, overrides=settings)
        for source in (
            write_rows(tmp_path / "same.csv", same),
            write_rows(tmp_path / "swapped.csv", rows),
        )
    )
    a, b = (medisent.load(run).network.state_dict() for run in (paired, apart))
    assert {name.split(".")[0] for name in a if not a[name].equal(b[name])} == {"matcher"}
    assert provenance(paired)["subjects"]["labelled"] == 0
