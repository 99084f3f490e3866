"""Runs written by released versions. Never regenerate one; add a folder for each new format."""

import shutil
from pathlib import Path

import pytest

import medisent
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401
from tests.helpers import provenance, read_rows


@pytest.fixture(
    params=sorted((Path(__file__).parents[1] / "stored").iterdir()), ids=lambda p: p.name
)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_it_segments_through_its_own_configs_and_the_api(stored, blobs, tmp_path):
    options = {"bundle_root": str(stored), "manifest": str(blobs), "output_dir": str(tmp_path)}
    bundle_run(stored / "configs/inference.json", **options)
    bundle_run(stored / "configs/evaluate.json", split="val", **options)
    dice = [float(row["dice"]) for row in read_rows(tmp_path / "scores.csv")]
    assert sum(dice) / 2 == pytest.approx(provenance(stored)["validation"]["dice"], abs=0.03)
    for source in ({"masks": tmp_path}, {"model": stored}):
        assert medisent.evaluate(blobs, **source).scores["dice"].min() > 0.85


def test_it_resumes(stored, blobs):
    steps = provenance(stored)["steps"] + 2
    options = {"manifest": str(blobs), "output_dir": str(stored), "training::steps": steps}
    bundle_run(stored / "configs/train.json", resume=True, **options)
    assert provenance(stored)["steps"] == steps
    assert float(read_rows(stored / "history.csv")[-1]["val_dice"]) > 0.85
