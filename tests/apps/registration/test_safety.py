"""Registration leaves alone what it cannot improve, finds what lies far off, and flags failure."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import medisent
from medisent import Volume
from medisent.apps.registration import solver
from medisent.data.orientation import Orientation
from tests.modalities import centred, marble, points

SHAPE = (30, 34, 26)
AFFINE = centred(SHAPE, (3.0, 3.0, 3.5), 1)
PLACES = points(SHAPE, AFFINE)


def head(places, *, inverted=False):
    """A soft-edged ellipsoid of lumpy tissue in noisy air."""
    inside = np.clip(6 * (1.1 - np.linalg.norm(places / (42, 48, 40), axis=-1)), 0, 1)
    tissue = marble(0.7 * places, 3)
    noise = np.random.default_rng(int(inverted)).normal(0, 2, inside.shape)
    return inside * (40 + 100 * ((1 - tissue) ** 1.5 if inverted else tissue)) + noise


MOVING, FIXED = Volume(head(PLACES), AFFINE), Volume(head(PLACES, inverted=True), AFFINE)
#: A cylinder of other tissue.
LEG = Volume((np.linalg.norm(PLACES[..., :2], axis=-1) < 35) * (1 + marble(PLACES, 4)), AFFINE)


def motion(degrees, shift_mm):
    return from_matvec(Rotation.from_rotvec(degrees, degrees=True).as_matrix(), shift_mm)


def slices(scan, start, stop):
    affine = scan.affine @ from_matvec(np.eye(3), [0, 0, start])
    return Volume(scan.array[..., start:stop], affine)


def moved(scan, matrix):
    return replace(scan, affine=matrix @ scan.affine)


def error_mm(result, matrix, start=0, stop=None):
    truth = apply_affine(matrix, PLACES) - PLACES
    errors = np.linalg.norm(result.displacement_mm - truth, axis=-1)
    return errors[..., start:stop][FIXED.array[..., start:stop] > 20].mean()


def test_aligned_scans_stay_exactly_where_they_are():
    blurred = replace(MOVING, array=ndimage.gaussian_filter(MOVING.array, 1))  # as a PET is
    result = medisent.register(blurred, FIXED)
    assert result.stages == {"rigid": False, "affine": False, "deformable": False}
    assert (result.flags, np.abs(result.displacement_mm).max()) == ((), 0)


def test_a_slab_far_from_the_middle_and_from_its_header_is_found():
    matrix = motion((8, -6, 10), (9, -7, 40))
    result = medisent.register(moved(slices(MOVING, 4, 10), matrix), FIXED)
    assert error_mm(result, matrix, 4, 10) < 1
    assert (result.stages, result.flags) == (
        {"rigid": True, "affine": False, "deformable": False},
        (),
    )


def test_scans_that_share_only_their_ends_are_not_pulled_together():
    matrix = motion((0, 0, 3), (3, -2, 1))
    result = medisent.register(
        moved(slices(MOVING, 10, 26), matrix), slices(FIXED, 0, 16), transform="rigid"
    )
    np.testing.assert_allclose(result.matrix[:3, 3], matrix[:3, 3], atol=1)


def test_a_header_turned_by_180_degrees_is_turned_back():
    matrix = motion((0, 0, 180), (5, 0, 0)) @ motion((9, 0, 0), (0, 0, 0))
    result = medisent.register(moved(MOVING, matrix), FIXED, transform="rigid")
    assert error_mm(result, matrix) < 1
    assert (np.linalg.norm(result.turn_degrees), result.flags) == (pytest.approx(180, abs=2), ())


def test_a_mirrored_header_is_flagged_and_not_mirrored_back():
    result = medisent.register(moved(MOVING, np.diag([-1.0, 1, 1, 1])), FIXED, transform="rigid")
    assert solver.MIRRORED in result.flags
    assert np.linalg.det(result.matrix) > 0


@pytest.mark.parametrize(("away_mm", "words"), [(6, "left where its header"), (400, "best guess")])
def test_unrelated_scans_are_flagged(away_mm, words):
    other = moved(LEG, motion((0, 0, 0), (away_mm, 0, 0)))
    result = medisent.register(other, FIXED)
    (flag,) = result.flags
    assert words in flag
    assert np.any(result.displacement_mm) == any(result.stages.values()) == (away_mm == 400)


NOISY = replace(MOVING, array=MOVING.array + np.random.default_rng(0).normal(0, 130, SHAPE))


@pytest.mark.parametrize(("shift_mm", "is_flagged"), [(5, True), (15, False)])
def test_a_weak_match_is_flagged_unless_it_is_far_better_than_the_headers(shift_mm, is_flagged):
    result = medisent.register(moved(NOISY, motion((0, 0, 0), (shift_mm, 0, 0))), FIXED)
    assert result.stages["rigid"]
    assert result.distinctness < solver.WEAK
    assert ["only weakly" in flag for flag in result.flags] == [True] * is_flagged


def test_a_learnt_code_guides_the_stages_where_mind_is_weak():
    """The code is the tissue without its noise, as a perfect encoder would give it."""
    matrix = motion((4, 0, 6), (12, 0, 0))
    scans = moved(NOISY, matrix), FIXED
    codes = [
        torch.tensor(Orientation.of(scan).apply(MOVING.array)[None] / 30, dtype=torch.float32)
        for scan in scans
    ]
    plain, guided = (
        error_mm(solver.solve(*scans, "rigid", torch.device("cpu"), learnt), matrix)
        for learnt in ((None, None), codes)
    )
    assert guided < 0.5 * plain


def test_a_deformation_keeps_volumes_where_the_scans_give_no_reason_to_change_them(monkeypatch):
    """The true warp is a shear, so every change of volume is made up."""
    sheared = PLACES + np.sin(PLACES[..., 1:2] / 18) * (4, 0, 0)
    noise = np.random.default_rng(7).normal(0, 35, SHAPE)
    fixed = Volume(head(sheared, inverted=True) + noise, AFFINE)
    monkeypatch.setattr(solver, "CLEAR_GAIN", -1)
    held = medisent.register(MOVING, fixed)
    monkeypatch.setattr(solver, "INCOMPRESSIBILITY", 0)
    free = medisent.register(MOVING, fixed)
    assert held.stages["deformable"]
    assert held.jacobian.std() < 0.6 * free.jacobian.std()


def test_a_deformation_of_one_small_part_is_kept():
    push = np.exp(-np.square(PLACES - (15, 15, 0)).sum(-1, keepdims=True) / (2 * 14**2)) * (4, 0, 0)
    result = medisent.register(MOVING, Volume(head(PLACES + push), AFFINE))
    errors = np.linalg.norm(result.displacement_mm - push, axis=-1)
    assert errors[push[..., 0] > 2].mean() < 1.5


def test_a_single_slice_is_neither_turned_over_nor_tilted():
    plane = Volume(ndimage.zoom(MOVING.array[..., 13:14], (2, 2, 1)), np.eye(4))
    result = medisent.register(replace(plane, array=plane.array[::-1]), plane)
    assert solver.MIRRORED in result.flags
    assert result.matrix[2, 2] == pytest.approx(1)
    with pytest.raises(medisent.MedisentError, match="not parallel"):
        medisent.register(moved(plane, motion([10, 0, 0], [0, 0, 0])), plane)


def test_labels_of_one_name_are_both_removed_with_their_registration(tmp_path, cli):
    scan, label = FIXED.save(tmp_path / "a.nii"), replace(FIXED, array=FIXED.array > 90)
    labels = [
        word for name in "pq" for word in ("--label", label.save(tmp_path / name / "seg.nii"))
    ]
    command = "register", scan, scan, "-o", tmp_path / "out", "--transform", "rigid"
    for further, count in ((labels, 2), (["--overwrite"], 0)):
        assert cli(*command, *further)[0] == 0
        assert len(list(tmp_path.glob("out/*seg*"))) == count
