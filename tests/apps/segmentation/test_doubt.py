"""The expected Dice, against closed forms, a simulated truth, and masks whose Dice is known."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import medisent
from medisent import MedisentError, Volume
from medisent.apps.segmentation.calibration import Outcome, fit
from medisent.apps.segmentation.doubt import Calibration, Signs, mean_dice, signs_of
from medisent.data.grid import NetworkGrid
from medisent.metrics.segmentation import dice
from tests.helpers import TRAINED, blob, oblique, reorder, write_blobs

AFFINE = oblique((1.5, 1.5, 6.0))


def block(last=1.0):
    """Four slices of a square of 10 voxels, of which the last has this probability."""
    chance = np.zeros((30, 30, 7), np.float32)
    chance[10:20, 10:20, 1:5] = [1, 1, 1, last]
    return np.stack([1 - chance, chance])


def signs(probabilities, mask=None):
    return signs_of(probabilities, probabilities.argmax(0) if mask is None else mask, {"a": 1})["a"]


def test_a_sure_structure_has_no_doubt_and_an_unsure_slice_its_share():
    assert signs(block()) == (0, 0, [])
    # 0.8 and 0.2 soften to 2/3 and 1/3. Eroding leaves 8 by 8 of the slice.
    kept, dropped = signs(block(0.8)), signs(block(0.2))
    assert kept[:2] == pytest.approx([1 - 2 * (300 + 200 / 3) / (700 + 200 / 3), 12.8 / 400], 1e-4)
    assert dropped[:2] == pytest.approx([1 - 600 / (600 + 100 / 3), 12.8 / 300], 1e-4)
    assert kept.slices == dropped.slices == [4]


def test_what_was_cleaned_away_does_not_count_at_any_resolution_of_the_mask():
    probabilities, mask = block(0.8), block().argmax(0)
    probabilities[:, :5, :5] = 0.5
    for grid in (mask, np.kron(mask, np.ones((3, 2, 1), int)), mask[::2, ::2]):
        assert signs(probabilities, grid) == signs(block(0.8))


@pytest.mark.parametrize("flips", [(1, 1, 1), (1, 1, -1), (-1, -1, 1)])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_slices_have_the_numbers_of_the_file(order, flips):
    chance, affine = reorder(block(0.8)[1], AFFINE, order, flips)
    grid = NetworkGrid.of(Volume(chance, affine), (1.5, 1.5))
    oriented = grid.orientation.apply(chance)
    doubt = Calibration().doubt({"a": signs(np.stack([1 - oriented, oriented]))}, grid, [])
    across = np.nonzero((chance > 0) & (chance < 1))[chance.shape.index(7)]
    assert doubt.slices == [across[0] + 1]


def test_an_absent_class_is_a_miss_only_if_every_scan_has_it():
    grid = NetworkGrid.of(Volume(block()[0], AFFINE), (1.5, 1.5))
    assert math.isnan(nothing := mean_dice([Calibration().doubt({}, grid, [])]))
    assert not Calibration().flags(nothing)
    assert mean_dice([Calibration(always=["b"]).doubt({"a": signs(block())}, grid, [])]) == 0.5


def test_the_flag_is_at_twice_the_usual_error():
    flagged = [bool(Calibration(usual_dice=0.9).flags(score)) for score in (0.79, 0.81)]
    assert flagged == [True, False]


def test_the_fit_finds_a_simulated_law_and_its_volumes_hold_nine_times_in_ten():
    random, outcomes = np.random.default_rng(0), []
    for scan in range(600):
        drawn = Signs(random.uniform(0.05, 0.3), random.uniform(0, 0.05), [])
        error = 0.3 * drawn.edges + 2.5 * drawn.patches
        ratio = math.exp(random.normal(0, 0.8 * error))
        outcomes.append(Outcome(scan, drawn, error + random.normal(0, 0.005), ratio))
    fitted = fit(outcomes)
    assert (fitted.edges, fitted.patches) == pytest.approx((0.3, 2.5), rel=0.05)
    assert fitted.spread == pytest.approx(0.8 * stats.norm.ppf(0.95), rel=0.1)
    assert fit([]).edges == pytest.approx(Calibration().edges)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    manifest = write_blobs(folder, ("train",) * 4 + ("val",) * 5)
    overrides = TRAINED | {"model.flips": False, "model.cardiac": False}
    return medisent.train("unet", manifest, folder / "run", overrides=overrides)


def noisy(level):
    image, label = blob(20)
    noise = np.random.default_rng(0).normal(0, level, image.shape)
    return Volume(image + noise, AFFINE), label


def test_a_run_learns_to_rank_and_flag_its_masks(calibrated):
    model, masks, scores = medisent.load(calibrated, "cpu"), [], []
    for scan, label in map(noisy, (0, 40, 80, 160, 320, 640)):
        masks.append(model.segment(scan))
        scores.append(np.mean([dice(masks[-1].array == n, label == n) for n in (1, 2)]))
    expected = [mask.checks["expected_dice"] for mask in masks]
    assert stats.spearmanr(expected, scores).statistic > 0.9
    assert expected[0] == pytest.approx(scores[0], abs=0.05)
    assert not masks[0].flags
    assert "is usual" in masks[-1].flags[-1]


def test_the_flag_is_printed_and_stored_with_the_mask(calibrated, cli, tmp_path):
    scan = noisy(640)[0].save(tmp_path / "scan.nii.gz")
    code, printed = cli("segment", scan, "-o", tmp_path / "out", "--model", calibrated)
    assert (code, "scan: Low expected Dice" in printed) == (0, True)
    assert medisent.read_volume(tmp_path / "out/scan.nii.gz").checks["expected_dice"] < 0.8


def test_each_frame_has_its_own_doubt(calibrated):
    frames = [noisy(level)[0] for level in (0, 320)]
    model = medisent.load(calibrated, "cpu")
    mask = model.segment(replace(frames[0], array=np.stack([f.array for f in frames], -1)))
    alone = [model.segment(frame).checks["expected_dice"] for frame in frames]
    assert [mean_dice(mask.at(n).doubts) for n in (0, 1)] == pytest.approx(alone, abs=1e-4)
    assert mask.checks["expected_dice"] == pytest.approx(np.mean(alone), abs=1e-4)


def test_a_calibration_holds_only_for_its_weights(calibrated, tmp_path):
    run = shutil.copytree(calibrated, tmp_path / "run")
    assert medisent.load(run, "cpu").review.calibration.always == ["myo", "lv"]
    weights = torch.load(run / "models/model.pt")
    torch.save({name: value * 2 for name, value in weights.items()}, run / "models/model.pt")
    assert medisent.load(run, "cpu").review.calibration == Calibration()
    shutil.copy(calibrated / "models/model.pt", run / "models")
    path = run / "models/calibration.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"edges": "many"}))
    with pytest.raises(MedisentError, match=r"calibration\.json: damaged"):
        medisent.load(run, "cpu")
