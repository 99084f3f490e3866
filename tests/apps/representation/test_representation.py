"""The `vae` and `infogan` bundles, from training to a study."""

import numpy as np
import pandas as pd
import pytest

import medisent
from medisent import MedisentError
from medisent.data.phantoms import factors as factor_phantom
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401
from tests.helpers import read_rows

SMALL = {"model.widths": [8, 16], "training.batch_size": 32, "training.validations": 1}
BRIEF = SMALL | {"training.steps": 3}


@pytest.fixture(scope="module")
def growing(tmp_path_factory):
    return factor_phantom.write_growing_phantom(tmp_path_factory.mktemp("growing"), count=60)


@pytest.fixture(scope="module")
def timed(growing, tmp_path_factory):
    given = SMALL | {"model.objective": "plain", "model.time": "year", "training.steps": 200}
    return medisent.train("vae", growing, tmp_path_factory.mktemp("timed"), None, given)


def test_the_phantom_draws_its_factors_and_they_are_independent(cli, tmp_path):
    assert cli("phantom", "factors", "-o", tmp_path)[0] == 0
    assert "exists already" in cli("phantom", "growing", "-o", tmp_path)[1]
    table = pd.read_csv(tmp_path / "manifest.csv")
    assert np.abs(table[list(factor_phantom.FACTORS)].corr() - np.eye(5)).max(axis=None) < 0.03
    hearts = medisent.read_volume(tmp_path / "hearts.nii.gz").array[:, :, 0, :200]
    for heart, row in zip(np.moveaxis(hearts, 2, 0) / 255, table.itertuples(), strict=False):
        x, y = np.meshgrid(*[4.0 * np.arange(32) - 62] * 2, indexing="ij")
        near = np.hypot(x - row.position, y + 8) < row.cavity + row.wall / 2
        area = 16 * (heart[near] > (1 + row.contrast) / 2).sum()
        assert np.sqrt(area / np.pi) == pytest.approx(row.cavity, abs=2)  # half a pixel


def test_latent_projection_orders_the_visits_of_new_hearts(growing, timed, tmp_path):
    def in_order(run):
        model, rows = medisent.load(run), pd.read_csv(growing)
        along = model.progression(model.encode(growing.with_name("hearts.nii.gz")))
        steps = np.diff(along[rows["split"] == "test"].reshape(-1, 4))
        return (steps > 0).mean()

    assert in_order(timed) > 0.95
    # The same run, but told that time runs backwards, finds the opposite direction.
    table = pd.read_csv(growing).assign(image=growing.with_name("hearts.nii.gz"))
    table.assign(year=2020 - table["year"]).to_csv(tmp_path / "m.csv", index=False)
    given = SMALL | {"model.objective": "plain", "model.time": "year", "training.steps": 200}
    assert in_order(medisent.train("vae", tmp_path / "m.csv", tmp_path / "run", None, given)) < 0.05


def test_the_command_the_bundle_and_the_api_give_one_code(growing, timed, cli, tmp_path):
    assert cli("encode", growing, "--model", timed, "-o", tmp_path / "a")[0] == 0
    given = {"bundle_root": str(timed), "manifest": str(growing), "output_dir": str(tmp_path / "b")}
    bundle_run(timed / "configs/inference.json", **given)
    first, second = (pd.read_csv(tmp_path / name / "codes.csv") for name in "ab")
    pd.testing.assert_frame_equal(first, second)
    codes = medisent.load(timed).encode(growing.with_name("hearts.nii.gz"))
    np.testing.assert_allclose(first.filter(regex=r"^z\d"), codes[first["frame"]], atol=1e-4)
    assert "cannot segment" in cli("segment", growing, "--model", timed, "-o", tmp_path / "c")[1]


def test_explain_draws_and_scores_the_code(growing, timed, cli, tmp_path):
    code, text = cli("explain", timed, growing, "-o", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert (code, page.count("data:image/png") >= 3) == (0, True), text
    assert all(word in page for word in ("PCA", "ICA", "mig", "unconfoundedness", "generativeness"))


def test_a_code_exports_at_its_own_size(timed, tmp_path):
    assert list(medisent.export(timed, tmp_path)) == ["onnx", "torchscript", "bundle"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"model.time": "cavity"}, "no training subject has two scans"),
        ({"model.objective": "ml", "model.group": "domain"}, "does not divide"),
        ({"model.objective": "causal", "model.concepts": "wall,cavty"}, "Did you mean 'cavity'"),
        ({"data.labelled": 2}, "has no meaning"),
    ],
)
def test_settings_that_the_manifest_cannot_meet(growing, tmp_path, given, words):
    with pytest.raises(MedisentError, match=words):
        medisent.train("vae", growing, tmp_path / "run", None, BRIEF | given)


@pytest.mark.usefixtures("studies_in_process")
def test_the_ready_study_has_a_floor_and_ranks_seeds(growing, tmp_path):
    given = BRIEF | {"methods": "causal", "seeds": "0,1", "training.steps": 40}
    found = medisent.study("vae", growing, tmp_path, given)
    assert (found.failures, found.summary["method"].tolist()) == ({}, ["causal", "PCA", "ICA"])
    assert found.summary["seeds"].tolist() == [2, 1, 1]
    assert 0 < found.summary["udr"][0] < 1
    summary = read_rows(tmp_path / "jobs/causal/official/labelled1.0/seed1/test/summary.csv")
    assert float(summary[0]["mig"]) == pytest.approx(found.scores.query("seed == 1")["mig"].item())
    assert "0 to do" in medisent.studies.study.dry_run("vae", growing, tmp_path, given, None)
    with pytest.raises(MedisentError, match="its own study"):
        medisent.study("vae", growing, tmp_path, {"methods": "plain,unet"})


def test_a_code_with_no_decoder_is_scored_but_draws_nothing(growing, tmp_path):
    run = medisent.train(
        "vae", growing, tmp_path / "r", None, BRIEF | {"model.objective": "ip_irm"}
    )
    scores = medisent.explain(run, growing, tmp_path).scores
    assert (scores["psnr"], 0 <= scores["mig"] <= 1) == (None, True)
    with pytest.raises(MedisentError, match="has no decoder"):
        medisent.explain(run, growing, directions=True)
