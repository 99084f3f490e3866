"""Post-processing that is chosen by evidence."""

import numpy as np
import pytest

import medisent
from medisent.apps.segmentation.cleaning import cleanup_gains, revised_cleanup
from medisent.apps.segmentation.settings import DeepSettings
from tests.helpers import blob, oblique, provenance, read_rows, save, write_rows


def test_gains_are_the_changes_of_the_dice():
    label = np.zeros((60, 8, 2), int)
    label[:3] = 1
    two = label.copy()
    two[-1] = 1
    helps, harms = (
        cleanup_gains(two, 0.6 * two, truth, {"a": 1}, (1, 1, 5), each_class=False)
        for truth in (label, two)
    )
    assert helps == pytest.approx({"largest_component": 1 / 7, "organs: a": 1 / 7})
    assert harms == pytest.approx({"largest_component": -1 / 7, "organs: a": -1 / 7})


def test_only_a_planned_step_that_harms_is_changed(caplog):
    model = DeepSettings(largest_component=False, organs=["a", "b", "c", "d"])
    gains = {"organs: a": -0.1, "organs: b": 0.0, "organs: c": -0.1, "organs: d": 0.1}
    gains |= {"organs: lesion": 0.1, "largest_component": 0.1}
    with caplog.at_level("INFO", "medisent"):
        changes = revised_cleanup(model, gains, ["organs", "largest_component"], "these")
    assert changes == {"organs": ["b", "d"]}
    assert "lesion" not in caplog.text  # no number of scans shows that the next has only one
    assert revised_cleanup(model, gains, [], "these") == {}


def test_validation_scans_with_two_pieces_turn_the_planned_clean_up_off(run, blobs, tmp_path):
    image, label = (np.concatenate(pair) for pair in zip(blob(4), blob(5), strict=True))
    affine, rows = oblique((1.5, 1.5, 6.0)), read_rows(blobs)
    rows[4]["image"] = save(tmp_path / "two.nii", image, affine)
    rows[4]["label"] = save(tmp_path / "two_gt.nii", label, affine)
    manifest = write_rows(tmp_path / "m.csv", rows)
    assert medisent.load(run).options.largest_component
    given = run, manifest, tmp_path / "run", None, {"training.steps": 2}
    for _ in range(2):  # resuming writes the configs anew
        tuned = medisent.train(*given, resume=True)
        mask = medisent.load(tuned).segment(rows[4]["image"]).array
        assert min((half > 0).sum() for half in np.split(mask, 2)) > 500
    assert provenance(tuned)["cleanup"]["largest_component"] < -0.2
