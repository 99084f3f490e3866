"""The further measures and flags, on hearts whose truth is known."""

import math
from dataclasses import replace

import numpy as np
import pytest

import medisent
from medisent import Volume
from medisent.apps.cardiac.checks import shape_flags
from medisent.apps.cardiac.heart import Details, measure_heart, numbers_of
from medisent.apps.cardiac.wall import wall_of
from medisent.results.record import Prediction
from medisent.results.volumes import voxel_counts
from tests.exams import ACROSS, THIRD, plane
from tests.hearts import AFFINE, SLICES, as_mask, beating, cylinders
from tests.helpers import reorder

CINE = beating(frames=24, ed=0)
ML_PER_MM2 = SLICES * 10 / 1000


def numbers(array, image=None, **known):
    return numbers_of(measure_heart(as_mask(array), Details(**known), image=image))


def test_indexed_measures_rates_wall_and_strain_match_the_closed_form():
    found = numbers(CINE, body={"height_cm": 180, "weight_kg": 80, "heart_rate_bpm": 75})
    turn = np.linspace(0, 2 * np.pi, 1000)
    volumes = np.pi * (20 + 5 * np.cos(turn)) ** 2 * ML_PER_MM2
    rate = np.abs(np.gradient(volumes, 0.8 / 1000)).max()
    thin, thick = (math.sqrt(radius**2 + 500) - radius for radius in (25, 15))
    expected = {
        "frame_ms": 800 / 24,
        "bsa_m2": 2,
        "lv_edvi_ml_m2": volumes.max() / 2,
        "massi_g_m2": math.pi * 500 * ML_PER_MM2 * 1.05 / 2,
        "cardiac_output_l_min": np.ptp(volumes) * 75 / 1000,
        "peak_ejection_ml_s": rate,
        "peak_filling_ml_s": rate,
        "circumferential_strain_percent": -40,
        "wall_01_mm": thin,
        "wall_16_mm": thin,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.03)
    assert found["max_wall_mm"] == pytest.approx(thin, abs=0.4)
    assert found["radial_strain_percent"] == pytest.approx(100 * (thick / thin - 1), abs=2)


def tapering(thick_towards=None, slices=9):
    """A half ellipsoid in the patient, with a wall of 8 mm, but 14 on one side of its base."""
    affine = plane(ACROSS, THIRD, (1, 1, 10))
    x, y, z = np.indices((150, 150, slices + 2)) - np.reshape([75, 75, 0], (3, 1, 1, 1))
    offsets = np.stack([x, y], -1) @ affine[:3, :2].T
    radius, distance = 26 * np.sqrt((1 - (z / (slices + 0.2)) ** 2).clip(0)), np.hypot(x, y)
    head = [0, 0, 1] - affine[:3, 2] * affine[2, 2] / 100
    right = np.cross(affine[:3, 2] / 10, head)
    towards = {"anterior": head, "inferior": -head, "septum": right, None: 0 * head}

    def within(name, degrees):
        direction = towards[name] / (np.linalg.norm(towards[name]) or 1)
        return offsets @ direction > np.cos(np.radians(degrees)) * distance

    assert right[0] > 0
    outer = radius + 8 + 6 * (within(thick_towards, 35) & (z <= 3))
    label = 2 * (distance < outer) + (distance < radius)
    label[(label == 0) & within("septum", 60) & (distance < 2 * radius + 8)] = 1
    return (label * (z > 0) * (z <= slices)).astype(np.uint8), affine


@pytest.mark.parametrize(("order", "flips"), [([0, 1, 2], [1, 1, 1]), ([2, 1, 0], [-1, 1, -1])])
@pytest.mark.parametrize(("side", "number"), [("anterior", 1), ("inferior", 4)])
def test_a_thick_wall_is_found_in_its_own_segment_however_it_is_stored(side, number, order, flips):
    wall = wall_of(as_mask(*reorder(*tapering(side), order, flips)))
    segments = np.array(wall.segments_mm)
    assert (segments.argmax() + 1, wall.thickest_mm) == (number, pytest.approx(14, abs=0.6))
    np.testing.assert_allclose(segments[6:], 8, atol=0.3)


def test_the_right_ventricle_is_measured_at_its_own_frames_and_not_at_a_glitch():
    late = np.where(np.roll(CINE, 4, 3) == 1, 1, CINE * (CINE > 1)).astype(np.uint8)
    late[:, :, :5, 9:11][late[:, :, :5, 9:11] == 1] = 0
    found = numbers(late)
    assert (found["es_frame"], found["rv_es_frame"], found["rv_ed_frame"]) == (
        12,
        pytest.approx(16, abs=1),
        pytest.approx(4, abs=1),
    )
    assert (
        found["rv_ef_percent"] == medisent.measure(as_mask(late)).rv_ef_percent == pytest.approx(40)
    )


def test_papillary_muscles_as_muscle_move_from_the_cavity_to_the_mass():
    cine = CINE[..., ::4]
    values = np.array([0, 200, 50, 200.0])[cine]
    values[40:46, 36:44][cine[40:46, 36:44] == 3] = 60
    image = Volume(values + np.random.default_rng(0).normal(0, 8, cine.shape), AFFINE)
    blood, muscle = (numbers(cine, image, papillary=choice) for choice in ("blood", "muscle"))
    moved_ml = 6 * 8 * 1.25 * ML_PER_MM2
    assert blood["lv_edv_ml"] - muscle["lv_edv_ml"] == pytest.approx(moved_ml)
    assert muscle["mass_g"] - blood["mass_g"] == pytest.approx(1.05 * moved_ml)
    assert muscle["max_wall_mm"] == blood["max_wall_mm"]


@pytest.mark.parametrize(
    ("kept", "words"),
    [
        (slice(None), ""),
        (slice(4, None), "at the base"),
        (slice(7), "at the apex"),
        (slice(3, 6), "base and the apex"),
    ],
)
def test_a_stack_that_ends_inside_the_ventricles_is_flagged(kept, words):
    label, affine = tapering()
    for direction in (1, -1):
        flags = shape_flags(as_mask(label[:, :, kept][:, :, ::direction], affine))
        assert [words in flag for flag in flags if flag.startswith("Cut stack")] == [True] * bool(
            words
        )


def test_wide_gaps_and_a_structure_that_comes_and_goes_are_flagged():
    (flag,) = shape_flags(replace(as_mask(cylinders()), affine=AFFINE @ np.diag([1, 1, 1.5, 1])))
    assert flag.startswith("Wide gaps: the slices are 15.0 mm")
    array = CINE.copy()
    array[:, :, 1, 8:16][array[:, :, 1, 8:16] == 1] = 0
    assert not shape_flags(as_mask(array))  # the base leaves a slice once in each beat
    array[:, :, 1, 12] = CINE[:, :, 1, 12]
    (flag,) = shape_flags(as_mask(array))
    assert "of the right ventricle come and go between frames in slice 2" in flag


def corrected(edited, *, knows_the_prediction=True, cine=CINE):
    voxels = voxel_counts(as_mask(cine)) if knows_the_prediction else {}
    prediction = Prediction(model="", origin="", digests=[], voxels=voxels)
    frames = np.flatnonzero((edited != cine).any((0, 1, 2))).tolist()
    return measure_heart(as_mask(edited), Details(), prediction, frames)


@pytest.mark.parametrize("knows_the_prediction", [True, False])
@pytest.mark.parametrize("frames", [[0, 12], [23, 13], [0], [0, 5, 12], list(range(24))])
def test_edited_frames_at_ed_and_es_are_the_measured_ones(frames, knows_the_prediction):
    edited = CINE.copy()
    edited[:, :, 1:3, frames] = 0
    heart = corrected(edited, knows_the_prediction=knows_the_prediction)
    expected = (23, 13) if frames == [23, 13] else (0, 12)
    for found, value in ((heart.phases, 3), (heart.rv_phases, 1)):
        counts = (edited == value).sum((0, 1, 2))
        assert counts[list(found)].tolist() == counts[list(expected)].tolist()


def test_an_edit_in_mid_systole_moves_no_phase_and_is_flagged():
    edited = CINE.copy()
    edited[:, :, 1, 5] = 0
    heart = corrected(edited)
    assert numbers_of(heart)["lv_ef_percent"] == numbers(CINE)["lv_ef_percent"]
    assert "Unmeasured correction: the edits in frame 5" in " ".join(heart.flags)


def test_a_right_ventricle_that_was_edited_at_the_left_ones_es_is_measured_there():
    late = np.where(np.roll(CINE, 4, 3) == 1, 1, CINE * (CINE > 1)).astype(np.uint8)
    edited = late.copy()
    edited[:, :, 0, 12] = edited[:, :, 1, 12] == 1
    assert corrected(edited, cine=late).rv_phases[1] == 12


def test_a_corrected_glitch_that_the_model_took_for_ed_is_flagged():
    glitchy = CINE.copy()
    glitchy[..., 8] = cylinders(28)
    assert "Doubtful phase: ED is the corrected frame 8" in " ".join(
        corrected(CINE, cine=glitchy).flags
    )


@pytest.mark.parametrize("flips", [(1, 1, 1), (1, -1, 1), (-1, 1, -1)])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
@pytest.mark.parametrize("half_septum", [45, 75])
def test_segments_start_at_the_anterior_insertion_in_a_file_that_claims_to_be_axial(
    half_septum, order, flips
):
    """As in ACDC: the septum is on the picture's left, and the anterior wall at its top."""
    column, row, _ = np.indices((120, 120, 6)) - 59.5
    distance, clockwise = np.hypot(column, row), np.degrees(np.arctan2(-row, -column))
    is_anterior = (clockwise > half_septum) & (clockwise < half_septum + 60)
    label = 2 * (distance < 33 + 5 * is_anterior) + (distance < 25)
    label[(label == 0) & (abs(clockwise) < half_septum) & (distance < 50)] = 1
    stored = reorder(label.astype(np.uint8), np.diag([-1.0, -1, 10, 1]), order, flips)
    first_level = wall_of(as_mask(*stored)).segments_mm[:6]
    np.testing.assert_allclose(first_level, [12, 8, 8, 8, 8, 8], atol=0.8)
