"""`train --folds`, and the protocol `kfold`."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medisent
from medisent import MedisentError
from medisent.data.manifests.manifest import Row
from medisent.studies import processes
from medisent.studies.design import StudyFile
from medisent.studies.folds import make_folds
from tests.helpers import TINY, provenance, read_rows, write_rows

SHORT = TINY | {"training.steps": 40, "training.learning_rate": 0.01}


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(2, 5))
def test_each_subject_is_tested_once_and_domains_are_balanced(sizes, count):
    def row(subject, phase="", **cells):
        cells |= {
            "subject": subject,
            "case": subject + phase,
            "phase": phase,
            "person": (0, subject),
        }
        return Row(**cells, place="", image=Path("x.nii"), label=Path("y.nii"))

    rows = [
        row(f"{domain}{n}", phase, domain=domain)
        for domain, size in zip("abcde", [sizes[0] + count, *sizes[1:]], strict=False)
        for n in range(size)
        for phase in ("ED", "ES")
    ]
    kept = [row(split, split=split) for split in ("val", "test")]
    study = StudyFile(methods={"unet": {}}, protocol="kfold", folds=count)
    folds = make_folds([*rows, *kept], study)
    assert sorted(row.case for fold in folds for row in fold.tests) == sorted(r.case for r in rows)
    for fold in folds:
        tested, given = ({row.subject for row in part} for part in (fold.tests, fold.sources))
        assert given == {row.subject for row in rows} - tested | {"val"}
    shares = [Counter(row.domain for row in fold.tests) for fold in folds]
    assert all(np.ptp([share[row.domain] for share in shares]) <= 2 for row in rows)
    assert np.ptp([len(fold.tests) for fold in folds]) <= 2


@pytest.fixture(scope="module")
def one_site(blobs, tmp_path_factory):
    rows = [row | {"domain": ""} for row in read_rows(blobs)]
    return write_rows(tmp_path_factory.mktemp("one_site") / "m.csv", rows)


@pytest.fixture(scope="module")
def folds(one_site, tmp_path_factory, studies_in_process):
    return medisent.train("unet", one_site, tmp_path_factory.mktemp("folds"), None, SHORT, folds=2)


def test_the_scores_are_out_of_fold_and_the_page_states_the_protocol(folds):
    scores = read_rows(folds / "scores.csv")
    assert sorted(row["subject"] for row in scores) == sorted(["s0", "s1", "s2", "s3"] * 2)
    for row in scores:
        trained = read_rows(folds / "folds" / row["fold"] / "train.csv")
        assert row["subject"] not in {each["subject"] for each in trained}
    page = (folds / "report.html").read_text()
    for text in ("subjects were cross-validated", "40 steps", f"medisent {medisent.__version__}"):
        assert text in page


def test_the_run_is_its_folds_ensemble_wherever_it_is_moved(folds, one_site, tmp_path):
    model = medisent.load(shutil.copytree(folds, tmp_path / "moved"))
    assert model.name.startswith("moved ")
    scan, members = read_rows(one_site)[5]["image"], sorted(folds.glob("runs/*/*/*/*"))
    each = [medisent.load(member).probabilities(scan) for member in members]
    assert len(each) == 2
    np.testing.assert_allclose(model.probabilities(scan), np.mean(each, 0), atol=1e-5)
    assert medisent.evaluate(one_site, model).scores["dice"].mean() > 0.6
    assert "trained on 4 of these 8" in medisent.evaluate(one_site, model, split="all").notices[0]


def test_a_folds_run_names_no_subject(folds):
    texts = [path for kind in ("json", "csv", "txt") for path in folds.glob(f"runs/**/*.{kind}")]
    assert texts
    assert not [path for path in texts if re.search(r"(\b|\\n)s[0-7]\b", path.read_text())]


def test_resuming_trains_only_what_is_left(folds, one_site, tmp_path, studies_in_process):
    run = shutil.copytree(folds, tmp_path / "run")
    first, second = sorted(run.glob("runs/*/*/*/*"))
    stamp, weights = (first / "models/model.pt").stat().st_mtime_ns, provenance(second)
    shutil.rmtree(second)
    about = json.loads((run / "ensemble.json").read_text())
    (run / "ensemble.json").write_text(json.dumps(about | {"finished": False}))
    with pytest.raises(MedisentError, match=r"not finished.*--resume"):
        medisent.load(run)
    medisent.train("unet", one_site, run, None, SHORT, folds=2, resume=True)
    assert (first / "models/model.pt").stat().st_mtime_ns == stamp
    assert provenance(second)["weights_sha256"] == weights["weights_sha256"]
    assert len(medisent.load(run).members) == 2


def test_what_does_not_suit_folds_is_refused(folds, run, one_site, cli, tmp_path):
    new = "-o", tmp_path / "new"
    for command, remedy in {
        ("train", "unet", one_site, "-o", folds, "--folds", 2): "--resume",
        ("train", "unet", one_site, "-o", folds, "--overwrite"): "Add --folds",
        ("train", "unet", one_site, "-o", run, "--folds", 2, "--overwrite"): "a single run",
        ("train", "unet", one_site, *new, "--folds", 5): "fewer folds",
        ("train", "unet", one_site, *new, "--folds", 1): "folds",
        ("train", "unet", one_site, *new, "--folds", 2, "--set", "seeds=0,1"): "no section",
        ("train", "unet", one_site, *new, "--slurm"): "Add --folds",
        ("train", "vae", one_site, *new, "--folds", 2): "bundles that segment",
        ("train", folds, one_site, *new): "Give one fold",
        ("export", folds, *new): "Give one fold",
        ("adapt", folds, one_site, *new): "Give one fold",
        ("explain", folds, one_site, *new): "one of its runs",
        ("study", "lgg", one_site, *new, "--set", "folds=2"): "protocol kfold",
    }.items():
        code, said = cli(*command)
        assert (code, remedy in said) == (2, True), said
    assert not (tmp_path / "new").exists()


def test_parallel_jobs_each_get_a_gpu_of_their_own(tmp_path, monkeypatch):
    started, polls = [], {"a": [None, None, None, 0], "b": [0], "c": [0]}

    def start(folder, environment):
        started.append(environment["CUDA_VISIBLE_DEVICES"])
        return Mock(poll=Mock(side_effect=polls[folder.name]), returncode=0)

    monkeypatch.setattr(processes, "_start", start)
    monkeypatch.setattr("medisent.studies.schedule.cores", lambda: 8)
    assert not processes.run_workers({name: tmp_path / name for name in polls}, None, ["4", "7"])
    assert started == ["4", "7", "7"]
