import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import medisent
from medisent import progress
from medisent.cli import demo
from medisent.cli.main import app
from tests.helpers import provenance, read_rows, write_rows


def test_help_and_listing_load_no_heavy_library():
    script = """
import contextlib, sys
from medisent.cli.main import main
for arguments in (["--help"], ["train", "--help"], ["bundles"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sorted({"torch", "monai", "pandas", "numpy"} & set(sys.modules)))
"""
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "sdnet" in text
    assert text.endswith("[]\n")


def test_every_public_name_loads():
    assert all(getattr(medisent, name) for name in medisent.__all__)


def test_bundles_prints_a_folder(cli):
    assert (Path(cli("bundles", "unet")[1].strip()) / "configs/train.json").is_file()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("bundles sdnett", "Did you mean 'sdnet'"),
        ("check absent.csv", "absent.csv: cannot open"),
        ("check .", "no scan was found"),
        ("train unet m.csv -o run --set training.minuts=1", "Did you mean 'minutes'"),
        ("train unet m.csv -o run --set minutes=1", "is no setting"),
        ("train unet m.csv -o run --set training.minutes", "give a value"),
        ("train unet m.csv -o run --set model.decoder=film", "Unknown setting"),
        ("segment a.nii -o out --model sdnet", "no weights until it is trained"),
        ("evaluate m.csv -o out", "either a model"),
    ],
)
def test_bad_usage_is_one_line_and_the_code_2(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    code, text = cli(*arguments.split())
    assert (code, text.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert words in text


def test_check_sums_up_each_domain(cli, blobs):
    code, text = cli("check", blobs)
    assert code == 0
    for words in (
        "Domain b",
        "2 train, 1 val, 1 test",
        "1.5 x 1.5 x 6 mm",
        "myo (in 4), lv (in 4)",
    ):
        assert words in text


def test_check_lists_all_problems_by_row(cli, blobs, tmp_path):
    rows = read_rows(blobs)
    rows[1]["image"] = "absent.nii"
    rows[2]["classes"] = "myo=1"
    rows[3]["split"] = "tset"
    rows[4]["label"] = rows[0]["label"]
    rows[5] |= {"image": rows[0]["image"], "label": ""}
    rows[6]["subject"] = "s0"
    code, text = cli("check", write_rows(tmp_path / "m.csv", rows))
    problems = [line for line in text.splitlines() if line.startswith("Problem: ")]
    causes = "no such file", "has no class", "unknown split", "grid", "identical", "in both"
    assert code == 2
    for number, (problem, cause) in enumerate(zip(problems, causes, strict=True), 3):
        assert f"row {number}: " in problem
        assert cause in problem


def test_progress_gives_the_time_left(monkeypatch, caplog):
    times = iter([0.0, 30.0])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
    with caplog.at_level(logging.INFO, "medisent"), progress.Progress("Training") as shown:
        shown.update(0.25, "step 9")
    assert caplog.messages == ["Training: 25%, 1:30 left, step 9"]


@pytest.mark.usefixtures("short_decoders")
def test_the_demo_holds_a_vendor_out_and_says_that_it_is_synthetic(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SUBJECTS_PER_VENDOR", 2)
    code, text = cli(
        "demo", "-o", tmp_path, "--set", "training.steps=3", "--set", "model.widths=[8]"
    )
    assert code == 0, text
    assert "synthetic" in text
    assert "These data are synthetic" in (tmp_path / "report.html").read_text()
    assert provenance(tmp_path / "run")["domains"] == ["vendor A", "vendor B", "vendor C"]
    assert {row["domain"] for row in read_rows(tmp_path / "evaluation/scores.csv")} == {"vendor D"}
    assert cli("demo", "-o", tmp_path)[0] == 2


def test_an_option_that_takes_one_value_is_not_given_twice(cli, blobs, tmp_path):
    code, text = cli("segment", blobs, "-o", tmp_path, "--split", "val", "--split", "test")
    assert (code, "--split is given twice" in text, list(tmp_path.iterdir())) == (2, True, [])


def test_the_help_lists_every_command_once_and_the_main_job_first(cli):
    listed = re.findall(r"^  ([a-z][a-z-]+)  ", cli("--help")[1], re.MULTILINE)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert listed[:2] == ["train", "segment"]
