"""What a run's report says of its plan and its validation."""

import html

import pytest

import medisent
from medisent.reports.training import training_blocks, training_notices
from tests.helpers import TINY, provenance


def history(scores, **further):
    return [
        {"step": 10 * n, "loss": 1 / n, "val_dice": score, "val_dice_liver": score, **further}
        for n, score in enumerate(scores, 1)
    ]


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ([0.2, 0.5, 0.6, 0.7], "still rising, by 0.100"),
        ([0.2, 0.7, 0.69, 0.701], "had stopped rising"),
        ([0.2], "too few validations"),
    ],
)
def test_the_report_says_whether_validation_was_still_rising(scores, words):
    assert words in training_blocks(history(scores))[0].text


def test_a_class_that_never_got_above_zero_is_named():
    (notice,) = training_notices(history([0, 0.4], val_dice_cyst=0.0))
    assert "class cyst never" in notice


def test_a_runs_report_has_its_plan_and_its_kept_step(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr("medisent.reports.training.training_blocks", training_blocks)
    run = medisent.train("sdnet", blobs, tmp_path, overrides=TINY)
    page, about = html.unescape((run / "report.html").read_text()), provenance(run)
    reasons = {setting: reason for setting, _, reason in about["reasons"]}
    assert reasons["data.patch_size"] == "given" != reasons["data.spacing_mm"]
    assert f"<td>{reasons['data.spacing_mm']}</td>" in page
    assert f"weights of step {about['kept_step']} were kept" in page
    assert page.count("<img") == 2
