"""Runs written by released versions. Never regenerate one; add a folder for each release."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import medisent
from medisent.catalogue.bundles import bundle_names
from medisent.data.manifests.manifest import read_manifest
from medisent.runs.upgrade import upgrade
from tests.bundle.released import RUNS, SHORT, outputs
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401
from tests.helpers import provenance, read_rows

STORED = Path(__file__).parents[1] / "stored"
RELEASED = sorted(set(STORED.glob("*/*.tar.xz")) - {STORED / "0.2.0/results.tar.xz"})
#: One of the files that a bundle's inference.json writes, where that is no mask.
WRITTEN = {
    "registration": "*/displacement.nii.gz",
    "harmonisation": "harmonised.csv",
    "counterfactual": "counterfactuals.csv",
    "midnet": "scans.csv",
    "vae": "codes.csv",
    "infogan": "codes.csv",
    "sequential_vae": "codes.csv",
}


@pytest.fixture(params=RELEASED, ids=lambda path: f"{path.parent.name}-{path.name}")
def released(request, tmp_path):
    folder = tmp_path / request.param.name.removesuffix(".tar.xz")
    shutil.unpack_archive(request.param, folder, filter="data")
    return folder


@pytest.fixture
def manifest(released, tmp_path):
    (folder := tmp_path / "data").mkdir()
    return str(RUNS[released.name][0](folder))


def test_each_bundle_has_a_stored_run():
    assert {path.name.removesuffix(".tar.xz") for path in RELEASED} == set(RUNS) > {*bundle_names()}


def assert_gives_stored_output(released):
    found = outputs(released.name, medisent.load(released))
    with np.load(released / "outputs.npz") as stored:
        assert set(found) == set(stored)
        for name, wanted in stored.items():
            assert np.ptp(wanted) > 0, "a blank output would pin nothing"
            # Another CPU rounds differently, which can tip a voxel over to the next class.
            close = np.isclose(found[name], wanted, rtol=0, atol=1e-3 * np.ptp(wanted))
            assert close.mean() > 0.995, name


def one_run(folder):
    """The run itself, or its first fold."""
    return min(folder.rglob("provenance.json")).parent


def files_of(run):
    return {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_released_run_gives_its_stored_output_as_it_is_and_upgraded(released, cli):
    before, fingerprint = files_of(released), medisent.load(released).fingerprint
    assert_gives_stored_output(released)
    assert files_of(released) == before
    assert cli("upgrade", released)[0] == 0
    assert_gives_stored_output(released)
    assert medisent.load(released).fingerprint == fingerprint
    after = files_of(released)
    assert {text for path, text in before.items() if "configs" in path.parts} < {*after.values()}
    assert (cli("upgrade", released)[0], files_of(released)) == (0, after)


def test_a_released_run_infers_through_its_upgraded_config(released, manifest, tmp_path):
    upgrade(released)
    released = one_run(released)
    options = {"bundle_root": str(released), "manifest": manifest}
    options |= {"do": "domain=b"} if released.name == "counterfactual" else {}
    options |= {} if released.name in WRITTEN else {"report": False}
    bundle_run(released / "configs/inference.json", output_dir=str(tmp_path / "out"), **options)
    assert list((tmp_path / "out").glob(WRITTEN.get(released.name, "*.nii.gz")))
    if released.name in ("munit", "pseudo_healthy"):  # which also write what they draw
        model = medisent.load(released)
        row = next(row for row in read_manifest(manifest) if row.split == "test")
        if released.name == "munit":
            name, wanted = "translated", model.translate(row.image, row.modality)
        else:
            name, wanted = "healthy", model.pseudo_healthy(row.image).image
        written = medisent.read_volume(tmp_path / f"out/{row.case}_{name}.nii.gz")
        assert written.synthetic
        np.testing.assert_allclose(written.array, wanted.array, atol=1e-3)


def test_a_released_run_resumes_as_it_is(released, manifest):
    bundle, _, special = released.name.partition("-")
    run = one_run(released)
    given, steps = (bundle, manifest, released, None), provenance(run)["steps"]
    if special == "folds":  # whose budget cannot change
        medisent.train(*given, RUNS[released.name][1] | SHORT, resume=True, folds=2)
    else:
        medisent.train(*given, {"training.steps": (steps := steps + 2)}, resume=True)
    assert provenance(run)["steps"] == steps
    assert read_rows(run / "history.csv")[0]["step"] == "1"


@pytest.fixture
def earliest(tmp_path):
    """An SDNet that lacks most of today's settings."""
    return shutil.copytree(STORED / "format_1", tmp_path / "run")


def test_the_earliest_run_segments_through_its_own_configs_and_the_api(earliest, blobs, tmp_path):
    options = {"bundle_root": str(earliest), "manifest": str(blobs), "output_dir": str(tmp_path)}
    with pytest.raises(medisent.MedisentError, match="medisent upgrade RUN"):
        bundle_run(earliest / "configs/inference.json", **options)
    upgrade(earliest)
    bundle_run(earliest / "configs/inference.json", **options)
    bundle_run(earliest / "configs/evaluate.json", split="val", **options)
    dice = [float(row["dice"]) for row in read_rows(tmp_path / "scores.csv")]
    assert sum(dice) / 2 == pytest.approx(provenance(earliest)["validation"]["dice"], abs=0.03)
    for source in ({"masks": tmp_path}, {"model": earliest}):
        assert medisent.evaluate(blobs, **source).scores["dice"].min() > 0.85


def test_the_earliest_run_resumes(earliest, blobs):
    steps = provenance(*upgrade(earliest))["steps"] + 2
    options = {"manifest": str(blobs), "output_dir": str(earliest), "training::steps": steps}
    bundle_run(earliest / "configs/train.json", resume=True, **options)
    assert provenance(earliest)["steps"] == steps
    assert float(read_rows(earliest / "history.csv")[-1]["val_dice"]) > 0.85
