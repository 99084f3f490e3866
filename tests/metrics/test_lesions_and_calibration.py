import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import medisent
from medisent.metrics.calibration import calibration_error, error_auc, near_borders, reliability
from medisent.metrics.lesions import count_lesions
from tests.helpers import oblique, save, seeds, write_rows


@given(seeds)
def test_lesions_agree_with_simpleitks_components(seed):
    prediction, reference = np.random.default_rng(seed).random((2, 9, 8, 7)) < 0.06

    def touched(mask, other):
        image = sitk.ConnectedComponent(sitk.GetImageFromArray(mask.astype(np.uint8)), True)
        numbers = sitk.GetArrayFromImage(image)
        return [bool(other[numbers == n].any()) for n in range(1, numbers.max() + 1)]

    true, drawn = touched(reference, prediction), touched(prediction, reference)
    expected = true.count(True), true.count(False), drawn.count(False)
    assert count_lesions(prediction, reference) == expected


def test_evaluate_counts_lesions_and_millilitres(tmp_path):
    label, mask = np.zeros((2, 20, 8, 8), np.uint8)
    label[1, 1, 1] = label[2, 2, 2] = label[6, 1, 1] = label[10:12, 1, 1] = 1
    mask[2, 2, 2] = mask[11:14, 1, 1] = mask[17, 1, 1] = mask[17, 5, 5] = mask[19, 7, 1] = 1
    affine = oblique((2, 5, 10))
    row = {"subject": "a", "image": save(tmp_path / "a.nii", label + mask, affine)}
    row |= {"label": save(tmp_path / "gt.nii", label, affine), "classes": "lesion=1"}
    masks = save(tmp_path / "masks/a.nii", mask, affine).parent
    result = medisent.evaluate(write_rows(tmp_path / "m.csv", [row]), masks=masks)
    names = ["lesions_found", "lesions_missed", "lesions_false", "lesion_f1"]
    assert result.scores.loc[0, names].tolist() == [2, 1, 3, 0.5]
    assert result.scores.loc[0, ["volume_ml", "reference_ml"]].tolist() == pytest.approx([0.7, 0.5])
    assert result.summary.loc[0, [*names, "volume_bias_ml"]].tolist() == pytest.approx(
        [2, 1, 3, 0.5, 0.2]
    )


@given(seeds)
def test_the_border_is_what_a_distance_transform_gives(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(24, 20, 6)), 2)
    mask, spacing = np.digitize(noise, np.quantile(noise, (0.8, 0.95))), (1.0, 1.4, 2.5)
    depth = sum(ndimage.distance_transform_edt(mask == value, spacing) for value in range(3))
    np.testing.assert_array_equal(near_borders([mask], spacing, 3.1), depth <= 3.1)


def test_the_auc_is_scikit_learns_also_with_ties():
    random = np.random.default_rng(0)
    uncertainty = random.random(500).round(1)
    is_wrong = random.random(500) < uncertainty
    assert error_auc(uncertainty, is_wrong) == pytest.approx(roc_auc_score(is_wrong, uncertainty))


@pytest.mark.parametrize("excess", [0, 0.2])
def test_the_calibration_error_is_the_excess_of_confidence(excess):
    random = np.random.default_rng(0)
    confidence = random.uniform(0.4, 1, 200_000)
    is_right = random.random(200_000) < confidence - excess
    assert calibration_error(reliability(confidence, is_right)) == pytest.approx(excess, abs=0.005)
