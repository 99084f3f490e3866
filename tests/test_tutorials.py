"""The tutorials' own code blocks, run as they stand but for their budgets."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from medisent.data.phantoms import heart as phantom
from tests.bundle.test_bundles import _restore_logging  # noqa: F401
from tests.helpers import provenance

ROOT = Path(__file__).resolve().parents[1]
SHORTER = {
    r"training.minutes=\d+": "training.steps=2",
    r"training::minutes \d+": "training::steps 2",
    r"training: \{minutes: 1\}": "training: {steps: 2, validations: 1}\ndomains: [vendor D]",
    r'csv"\), 400': 'csv"), 200',
    "training::steps 300": "training::steps 3",
    "(?<=['\"])bundles/": f"{ROOT}/bundles/",
}


def blocks(name):
    text = (ROOT / f"docs/tutorials/{name}.md").read_text().replace("\\\n", "")
    for pattern, shorter in SHORTER.items():
        text = re.sub(pattern, shorter.replace("\\", "/"), text)
    return re.findall(r"^```(bash|python|yaml)\n(.*?)^```", text, re.S | re.M)


@pytest.fixture
def follow(cli, tmp_path, monkeypatch, studies_in_process, short_decoders):
    """Runs a tutorial in an empty folder, and returns the variables of its Python."""
    monkeypatch.chdir(tmp_path)

    def command(words):
        if words[0] == "medisent":
            code, said = cli(*words[1:])
            assert code == 0, said
        else:
            monkeypatch.setattr(sys, "argv", words[2:])
            runpy.run_module(words[2], run_name="__main__", alter_sys=True)

    def run(name):
        variables = {}
        for language, code in blocks(name):
            if language == "python":
                exec(code, variables)
            elif language == "yaml":
                Path(code.split()[1]).write_text(code)
            else:
                for line in code.splitlines():
                    command(shlex.split(line))
        return variables

    return run


@pytest.fixture
def few_hearts(monkeypatch):
    write = phantom.write_phantoms
    monkeypatch.setattr(phantom, "SLICES", 3)
    monkeypatch.setattr(phantom, "write_phantoms", lambda folder, **_: write(folder, subjects=2))


@pytest.mark.filterwarnings("ignore:`torch.jit:", "ignore:Duplicate key", "ignore:Detected dupl")
@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("first-model", ["run/report.html", "masks/D01_ED.nii.gz", "scores/report.html"]),
        ("correct", ["results/index.html", "corrected.csv", "after/report.html"]),
        ("study", ["study/report.html", "study/tables/overview.tex"]),
        ("own-network", ["scores/report.html", "explained/report.html", "exported/model.ts"]),
    ],
)
def test_a_tutorial_writes_what_it_says(follow, few_hearts, name, written):
    follow(name)
    assert all(Path(file).stat().st_size for file in written)


@pytest.mark.filterwarnings("ignore:Duplicate key", "ignore:Detected dupl")
def test_editing_a_bundle_and_overriding_it_give_one_run_with_those_parts(follow, few_hearts):
    follow("edit-a-bundle")
    edited, overridden = Path("edited"), Path("overridden")
    assert provenance(edited)["weights_sha256"] == provenance(overridden)["weights_sha256"]
    config = json.loads((overridden / "configs/train.json").read_text())
    entries = config["optimizer"], config["loss"], config["train"]["augmentation"][-1]
    names = [entry["_target_"] for entry in entries]
    assert names == ["torch.optim.Adam", "DiceFocalLoss", "torchio.RandomBlur"]


def test_the_own_loop_learns_the_phantom_in_forty_lines(follow, monkeypatch):
    monkeypatch.setattr(phantom, "SLICES", 4)
    assert len(blocks("own-loop")[1][1].splitlines()) <= 40
    variables = follow("own-loop")
    assert variables["dice"] > 0.85
    assert variables["swapped"].shape == (1, 1, 80, 80)
