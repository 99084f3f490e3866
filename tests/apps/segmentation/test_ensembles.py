"""Probabilities, uncertainty, volumes and ensembles."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import medisent
from medisent import MedisentError, Volume, read_volume
from medisent.metrics.segmentation import dice
from tests.helpers import TINY, blob, oblique, read_rows, save

IMAGE, LABEL = blob(7)
SCAN = Volume(IMAGE, oblique((1.1, 1.3, 6.0), 7))


@pytest.fixture(scope="module")
def in_3d(blobs, tmp_path_factory):
    """Another bundle, on another grid, with its classes the other way round."""
    overrides = TINY | {"model.spatial_dims": 3, "data.patch_size": [16, 16, 8]}
    overrides |= {"data.spacing_mm": [1.1, 1.3, 6.0], "data.classes": ["lv", "myo"]}
    overrides |= {"model.cardiac": False, "training.steps": 30}
    return medisent.train("unet", blobs, tmp_path_factory.mktemp("in_3d"), None, overrides)


def test_probabilities_lie_on_the_scans_grid_and_give_the_mask(run):
    model = medisent.load(run, overrides={"model.largest_component": False})
    probabilities = model.probabilities(SCAN)
    assert probabilities.shape == (3, *IMAGE.shape)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    assert (probabilities.argmax(0) == model.segment(SCAN).array).mean() > 0.999
    cine = Volume(np.stack([blob(1)[0], IMAGE], -1), SCAN.affine)
    np.testing.assert_allclose(model.probabilities(cine)[..., 1], probabilities, atol=1e-4)


def test_an_ensemble_is_the_mean_across_bundles_grids_and_orders_of_classes(run, in_3d):
    first, second = (medisent.load(each).probabilities(SCAN) for each in (run, in_3d))
    ensemble = medisent.load([run, in_3d])
    assert np.abs(first - second[[0, 2, 1]]).max() > 0.3
    np.testing.assert_allclose(
        ensemble.probabilities(SCAN), (first + second[[0, 2, 1]]) / 2, atol=1e-4
    )
    assert dice(ensemble.segment(SCAN).array == 2, LABEL == 2) > 0.7
    assert not ensemble.options.largest_component  # as only one of them would clean up
    assert ensemble.fingerprint != medisent.load(run).fingerprint


def test_runs_that_do_not_fit_together_are_refused(run, blobs, tmp_path):
    other = medisent.train("unet", blobs, tmp_path, None, TINY | {"data.classes": "lv"})
    with pytest.raises(MedisentError, match="need the same classes"):
        medisent.load([run, other])
    with pytest.raises(MedisentError, match="each only once"):
        medisent.load([run, run])


@pytest.mark.parametrize("frames", [1, 2])
def test_segment_writes_the_maps_also_beside_a_finished_mask(run, in_3d, cli, tmp_path, frames):
    image = np.stack([IMAGE, blob(1)[0]], -1) if frames > 1 else IMAGE
    scan, out = save(tmp_path / "a.nii", image, SCAN.affine), tmp_path / "out"
    command = "segment", scan, "-o", out, "--model", in_3d, "--model", run
    assert cli(*command)[0] == cli(*command, "--probabilities")[0] == 0
    written = nib.load(out / "a_probabilities.nii.gz")
    expected = np.moveaxis(medisent.load([in_3d, run]).probabilities(scan), 0, -1)
    np.testing.assert_allclose(written.get_fdata(), expected, atol=1e-4)
    np.testing.assert_allclose(written.affine, SCAN.affine, atol=1e-4)
    uncertainty = read_volume(out / "a_uncertainty.nii.gz").array
    np.testing.assert_allclose(uncertainty, 1 - expected.max(-1), atol=1e-4)
    assert "Uncertainty (red)" in (out / "a.html").read_text()
    assert cli(*command[:-2], "--overwrite")[0] == 0
    assert not list(out.glob("a_*"))  # they were another model's


def test_a_users_file_is_not_replaced_by_a_map(in_3d, cli, tmp_path):
    scan = save(tmp_path / "a.nii", IMAGE, SCAN.affine)
    theirs = save(tmp_path / "out/a_uncertainty.nii.gz", LABEL)
    code, said = cli("segment", scan, "-o", theirs.parent, "--model", in_3d, "--probabilities")
    assert (code, "exists already" in said) == (1, True)
    np.testing.assert_array_equal(read_volume(theirs).array, LABEL)


def test_any_model_gives_volumes_and_keeps_earlier_rows_and_notes(in_3d, cli, tmp_path):
    first, out = save(tmp_path / "=a.nii", IMAGE, SCAN.affine), tmp_path / "out"
    second = save(tmp_path / "b.nii", IMAGE + 1, SCAN.affine)
    cli("segment", first, "-o", out, "--model", in_3d)
    rows = read_rows(table := out / "volumes.csv")
    mask = read_volume(out / f"{rows[0]['case'].lstrip(chr(39))}.nii.gz")
    volumes = [(mask.array == mask.classes[r["class"]]).sum() * 1.1 * 1.3 * 6 / 1000 for r in rows]
    assert [float(row["volume_ml"]) for row in rows] == pytest.approx(volumes, abs=1e-3)
    assert min(volumes) > 0
    pd.read_csv(table).assign(note="seen").to_csv(table, sep=";", decimal=",", index=False)
    cli("segment", second, "-o", out, "--model", in_3d)
    cli("segment", first, "-o", out, "--model", in_3d)
    later = read_rows(table)
    assert [row["note"] for row in later] == ["seen", "seen", "", ""]
    assert [row["volume_ml"] for row in later[:2]] == [row["volume_ml"] for row in rows]
    table.write_text(f"My cohort\n{table.read_text().rstrip()},typed beside it\n")
    cli("segment", second, "-o", out, "--model", in_3d)
    assert (table.read_text()[:9], "typed beside it" in table.read_text()) == ("My cohort", True)


def test_evaluation_scores_and_draws_the_uncertainty(model, blobs, tmp_path):
    result = medisent.evaluate(blobs, model, output_dir=tmp_path)
    assert len(result.uncertainty) == 3
    assert result.uncertainty["error_auc"].min() > 0.7
    assert all(viewer.data["uncertainty"] for viewer in result.views.values())
    assert "calibration error" in (tmp_path / "report.html").read_text()
