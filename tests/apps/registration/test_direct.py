"""Registration with no model, on tissue whose true place is known everywhere."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation
from sklearn.metrics import normalized_mutual_info_score

import medisent
from medisent import MedisentError, Volume
from medisent.apps.registration.inverse import inverted
from medisent.apps.registration.mind import mind
from medisent.metrics.similarity import normalised_mutual_information
from tests.apps.registration.test_registration import error_mm
from tests.helpers import reorder
from tests.modalities import centred, inverted_pair, marble, points, true_warp

SHAPE, SPACING = (40, 36, 20), (2.0, 2.0, 3.5)
TURN = Rotation.from_euler("xyz", (11, -9, 12), degrees=True).as_matrix()
MATRICES = {"rigid": TURN, "affine": TURN @ np.diag([1.08, 0.94, 1.0]), "deformable": TURN}


def tissue(places):
    return marble(0.7 * places, 3)


def pair(kind, away_mm=0.0):
    """The fixed scan is inverted and bent in contrast, noisy, and on another grid."""
    affine, wide = centred(SHAPE, SPACING, 1), centred((44, 44, 44), (2.4, 2.4, 2.4), 2)
    places = points(SHAPE, affine)
    matched = (places + true_warp(1.6 * places, 4) * (kind == "deformable")) @ MATRICES[kind].T + (
        8,
        -6,
        5,
    )
    noise = np.random.default_rng(0).normal(0, 10, SHAPE)
    fixed = Volume(900 * (1 - tissue(matched)) ** 1.5 + noise, affine)
    moving = tissue(points((44, 44, 44), wide))
    wide[:3, 3] += away_mm
    return Volume(moving, wide), fixed, matched + away_mm - places


@pytest.mark.parametrize("kind", MATRICES)
def test_each_stage_recovers_its_kind_of_transform(kind):
    moving, fixed, truth = pair(kind)
    result = medisent.register(moving=moving, fixed=fixed, transform=kind)
    assert error_mm(result.displacement_mm, truth) < 0.5 < 8 < error_mm(0, truth)
    assert result.folded_share == 0
    if kind == "rigid":
        np.testing.assert_allclose(result.jacobian, 1, atol=1e-3)
    else:
        before = {"affine": "rigid", "deformable": "affine"}[kind]
        weaker = medisent.register(moving, fixed, transform=before).displacement_mm
        assert error_mm(weaker, truth) > 2 * error_mm(result.displacement_mm, truth)


def test_scans_whose_headers_lie_far_apart_are_found():
    moving, fixed, truth = pair("rigid", away_mm=300)
    assert (
        error_mm(medisent.register(moving, fixed, transform="rigid").displacement_mm, truth) < 0.5
    )


def test_padding_is_not_taken_for_an_edge():
    moving, fixed, truth = pair("rigid")
    padded = np.pad(fixed.array[5:-8, 3:-5] + 100, ((5, 8), (3, 5), (0, 0)))
    found = medisent.register(moving, replace(fixed, array=padded)).displacement_mm
    assert error_mm(found[5:-8, 3:-5], truth[5:-8, 3:-5]) < 0.5


@pytest.mark.parametrize("slices", [1, 3])
def test_few_slices_are_registered_too(slices):
    moving, fixed, truth = inverted_pair(51, (48, 44, slices), in_plane=True)
    found = medisent.register(moving, fixed).displacement_mm
    assert error_mm(found, truth) < 0.25 * error_mm(0, truth)


def test_neither_the_order_of_axes_nor_a_scan_itself_moves_anything():
    moving, fixed, _ = pair("affine")
    plain, turn = medisent.register(moving, fixed).displacement_mm, ((2, 0, 1), (-1, 1, -1))
    turned = medisent.register(
        Volume(*reorder(moving.array, moving.affine, (1, 0, 2), (1, -1, 1))),
        Volume(*reorder(fixed.array, fixed.affine, *turn)),
    )
    np.testing.assert_allclose(
        turned.displacement_mm, reorder(plain, fixed.affine, *turn)[0], atol=0.05
    )
    assert np.abs(medisent.register(fixed, fixed).displacement_mm).max() < 0.05


def test_the_code_ignores_gain_offset_and_inversion():
    image = torch.rand(9, 8, 7, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        mind(3 - 40 * image, SPACING), mind(image, SPACING), atol=1e-4, rtol=0
    )


def test_the_inverse_of_a_known_field():
    moving, fixed, truth = pair("deformable")
    there = points(moving.array.shape, moving.affine)
    back = there + inverted(truth.astype(np.float32), fixed, moving)
    indices = (back - fixed.affine[:3, 3]) @ np.linalg.inv(fixed.affine[:3, :3]).T
    inside = ((indices > 0) & (indices < np.array(SHAPE) - 1)).all(-1)
    again = (back + true_warp(1.6 * back, 4)) @ TURN.T + (8, -6, 5)
    assert inside.sum() > 10_000
    assert np.linalg.norm(again - there, axis=-1)[inside].max() < 0.05


def test_the_similarity_is_scikit_learns_in_another_form():
    a = np.random.default_rng(0).integers(4, size=(30, 30, 3))
    b = (a + (np.random.default_rng(1).random(a.shape) < 0.3)) % 4
    theirs = normalized_mutual_info_score(a.ravel(), b.ravel())
    assert normalised_mutual_information(a, b) == pytest.approx(2 / (2 - theirs))


def test_the_command_needs_no_model_and_simpleitk_undoes_it_by_the_inverse(cli, tmp_path):
    moving, fixed, _ = pair("deformable")
    paths = moving.save(tmp_path / "<t1>.nii"), fixed.save(tmp_path / "flair.nii")
    out = tmp_path / "out"
    assert cli("register", *paths, "-o", out)[0] == 0
    there, back = (
        sitk.DisplacementFieldTransform(sitk.ReadImage(out / f"{name}.nii.gz"))
        for name in ("displacement", "inverse")
    )
    for point in np.random.default_rng(0).uniform(-15, 15, (20, 3)).tolist():
        assert back.TransformPoint(there.TransformPoint(point)) == pytest.approx(point, abs=0.1)
    figures = json.loads((out / "registration.json").read_text())
    assert figures["similarity_after"] > figures["similarity_before"] + 0.2
    assert "Registration of &lt;t1&gt;.nii to flair.nii" in (out / "report.html").read_text()
    code, said = cli("register", *paths, "-o", tmp_path / "other", "--modality", "t1")
    assert (code, "Add --model" in said) == (2, True)
    with pytest.raises(MedisentError, match="rigid"):
        medisent.register(moving, fixed, transform="ridig")
