"""What `medisent register` writes and says."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import medisent
from medisent import MedisentError, Volume
from medisent.apps.registration.background import background_of
from medisent.apps.registration.result import Registration
from medisent.apps.registration.solver import Solution
from tests.apps.registration.test_safety import AFFINE, FIXED, LEG, MOVING, PLACES, motion, moved

BALL = np.linalg.norm(PLACES, axis=-1) < 20


def test_simpleitk_repeats_an_affine_result_from_the_transform_file(cli, tmp_path):
    matrix = motion((0, 0, 10), (6, -4, 3)) @ np.diag([1.1, 1.1, 1.1, 1])
    moving = moved(replace(MOVING, array=np.where(MOVING.array > 20, MOVING.array, -1000)), matrix)
    label = Volume(BALL, moving.affine).save(tmp_path / "ball.nii")
    paths = moving.save(tmp_path / "ct.nii"), FIXED.save(tmp_path / "mr.nii")
    code, said = cli("register", *paths, "-o", tmp_path, "--transform", "affine", "--label", label)
    assert (code, "Stages kept: rigid, affine" in said, "class 1: -2" in said) == (0, True, True)

    transform = sitk.ReadTransform(tmp_path / "transform.tfm")
    images = [sitk.ReadImage(path, sitk.sitkFloat32) for path in paths]
    wanted = sitk.GetArrayFromImage(sitk.Resample(*images, transform, sitk.sitkLinear, -1000)).T
    warped = medisent.read_volume(tmp_path / "warped.nii.gz").array
    np.testing.assert_allclose(warped, wanted, atol=0.5)

    figures = json.loads((tmp_path / "registration.json").read_text())
    assert figures["turn_degrees"] == pytest.approx([0, 0, 10], abs=1)
    assert figures["shift_mm"] == pytest.approx([6, -4, 3], abs=0.5)
    ball = figures["labels"]["warped_ball.nii.gz"]["classes"]["1"]
    assert ball["ratio"] == pytest.approx(1.1**-3, abs=0.03)
    assert ball["warped_ml"] == pytest.approx(4 / 3 * np.pi * 2**3, rel=0.05)
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Turn and shift", "Registered", "warped_ball.nii.gz: 1"))


def test_flags_are_shown_and_overwriting_leaves_no_earlier_label(cli, tmp_path):
    out, label = tmp_path / "out", Volume(BALL, AFFINE).save(tmp_path / "ball.nii")
    other = LEG.save(tmp_path / "other.nii")
    command = "register", other, FIXED.save(tmp_path / "mr.nii"), "-o", out, "--overwrite"
    code, said = cli(*command, "--label", label)
    (flag,) = json.loads((out / "registration.json").read_text())["flags"]
    assert (code, flag in " ".join(said.split())) == (0, True)
    assert flag in (out / "report.html").read_text()

    written = (warped := out / "warped_ball.nii.gz").read_bytes()
    Volume(~BALL, AFFINE).save(warped, overwrite=True)
    code, said = cli(*command)
    assert (code, "your own work" in " ".join(said.split()), warped.exists()) == (2, True, True)
    warped.write_bytes(written)
    assert (cli(*command)[0], warped.exists()) == (0, False)


def given(displacement_mm, **stages):
    solution = Solution(displacement_mm.astype(np.float32), np.eye(4), stages, 20.0, ())
    return Registration.of(replace(MOVING, array=np.where(BALL, 40, -3024)), FIXED, solution)


def test_beyond_a_ct_there_is_air_and_a_class_may_leave_the_view(tmp_path):
    result = given(0 * PLACES + 500)
    assert (result.warped.array == -1024).all()
    assert result.volume_changes(Volume(BALL, AFFINE))["1"].in_words == "out of view"
    with pytest.raises(MedisentError, match=r"\.tfm"):
        result.save_transform(tmp_path / "transform.mat")


def test_a_field_that_folds_is_flagged():
    assert "folds" in given(9 * np.sin(PLACES / 5), deformable=True).flags[0]


def test_the_background_of_a_signed_map_is_not_its_lowest_value():
    assert background_of(BALL * PLACES[..., 0]) == 0
