import gc
import importlib
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import medisent
from medisent.cli.main import main
from medisent.metrics.information import information_over_bias
from medisent.studies.worker import work
from tests.helpers import TRAINED, write_blobs
from tests.small_heart import ARCHIVE

SHARED = Path(__file__).resolve().parents[2] / "shared"

LONGEST = (
    "test_ranks",
    "test_tutorials",
    "test_study",
    "test_processes",
    "test_federation",
    "test_any_sequence",
    "test_bundles",
    "test_translation",
    "test_cardiac_cine",
)

torch.set_num_threads(1)
gc.set_threshold(50_000)  # at the default, a twentieth of the time goes to sweeping modules
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Hide GPUs from all but `pytest -m gpu`. The other tests rely on a CPU's repeatable runs."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("realdata") and not (SHARED / "data").is_dir():
        pytest.skip("the real data are absent")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA device, and `pytest -m gpu`")


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that both workers end together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_collection_finish():
    gc.freeze()  # the imported modules are then left out of every sweep


def work_here(folders, jobs, gpus):
    for folder in folders.values():
        work(folder)
    return {}


@pytest.fixture(scope="module")
def studies_in_process():
    """Run a study's jobs in this process. A new one takes longer to start than to train."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.import_module("medisent.studies.study"), "run_workers", work_here)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_training_curves():
    """Drawing a run's curves takes half of a tiny training. `tests/reports` draws them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("medisent.reports.training.training_blocks", lambda *_: [])
        yield


@pytest.fixture
def short_decoders(monkeypatch):
    """For tests of `explain` that do not look at the information over bias."""
    monkeypatch.setitem(information_over_bias.__kwdefaults__, "steps", 10)


@pytest.fixture(scope="session")
def shared():
    return SHARED


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """The manifest of a small, easy data set. Tests must not change its folder."""
    return write_blobs(tmp_path_factory.mktemp("blobs"))


@pytest.fixture(scope="session")
def run(blobs, tmp_path_factory):
    """An SDNet that has learnt the blobs. Tests must not change its folder."""
    overrides = TRAINED
    return medisent.train("sdnet", blobs, tmp_path_factory.mktemp("run"), overrides=overrides)


@pytest.fixture(scope="session")
def small_heart(tmp_path_factory):
    """The folder of the small, fixed cardiac run. Tests must not change it."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("small_heart"), filter="data")
    return folder


@pytest.fixture(scope="session")
def model(run):
    return medisent.load(run, "cpu")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("this machine has no browser")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as launched,
    ):
        yield launched


@pytest.fixture
def page(browser):
    """A window 1280 pixels wide. A script's error, or a request to the network, fails the test."""
    opened, faults = browser.new_page(offline=True, viewport={"width": 1280, "height": 800}), []
    opened.on("pageerror", faults.append)
    opened.on(
        "request", lambda asked: asked.url.startswith(("file:", "data:")) or faults.append(asked)
    )
    yield opened
    opened.close()
    assert not faults


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit code and all that it printed."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, "".join(capsys.readouterr())

    return call
