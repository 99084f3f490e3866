"""Results folders of release 0.2.0 open whole. `released.py` says what each holds."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from medisent import read_label, read_volume
from tests.helpers import blob, oblique, read_rows, save
from tests.results.released import ANY_ORGAN, UNET

ARCHIVE = UNET.parents[1] / "0.2.0/results.tar.xz"
CORRECTED = "002.nii.gz", "003.nii.gz", "004.seg.nrrd"


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ARCHIVE, ".", filter="data")
    shutil.unpack_archive(UNET, "unet", filter="data")


def contents(folder, names):
    return [Path(folder, name).read_bytes() for name in names]


@pytest.mark.parametrize(("measures_first", "is_other_model"), [(True, False), (False, True)])
def test_masks_of_any_organ_keep_their_corrections_and_added_columns(
    cli, run, measures_first, is_other_model
):
    edited = contents("organs", CORRECTED)
    if measures_first:
        assert cli("measure", "organs")[0] == 0
    model = ("--model", run, *ANY_ORGAN[2:]) if is_other_model else ANY_ORGAN
    assert cli("segment", "scans/organs", "-o", "organs", *model, "--overwrite")[0] == 0
    assert contents("organs", CORRECTED) == edited
    rows = read_rows(Path("organs/volumes.csv"))
    assert [row["corrected"] for row in rows] == ["no"] * 2 + ["yes"] * 6
    for row, file in zip(rows[1::2], ("001.nii.gz", *CORRECTED), strict=True):
        scan = read_volume(f"scans/organs/{file[:3]}.nii.gz")
        inside = scan.array[read_label(f"organs/{file}", like=scan).array == 2]
        assert (int(row["voxels"]), float(row["mean_intensity"])) == pytest.approx(
            (inside.size, inside.mean())
        )
        cells = [row[key] for key in ("case", "My Note", "Change", "my_flags")]
        assert cells == [file[:3], f"seen {file[:3]}", "-12,5", "mine"]
    assert not {"uncertainty.html", "001_uncertainty.nii.gz"} & {
        p.name for p in Path("organs").iterdir()
    }
    assert cli("manifest", "results", "organs", "-o", "m.csv")[0] == 0
    assert [Path(row["label"]).name for row in read_rows(Path("m.csv"))] == ["", *CORRECTED]


def test_another_scan_does_not_inherit_a_name_from_an_earlier_release(cli):
    newcomer = save(Path("later/001.nii.gz"), blob(9)[0], oblique((1.5, 1.5, 6.0)))
    assert cli("segment", newcomer, "-o", "organs", *ANY_ORGAN, "--overwrite")[0] == 0
    last = read_rows(Path("organs/volumes.csv"))[-1]
    assert (last["case"], last["My Note"]) == ("later_001", "")


def test_hearts_keep_their_corrections_measures_and_added_columns(cli):
    edited = contents("hearts", names := ("001.ES.seg.nrrd", "ES.nii.gz"))
    stored = Path("hearts/measures.csv").read_text("utf-8-sig").replace(",", ".").splitlines()
    before = [dict(zip(stored[0].split(";"), line.split(";"), strict=True)) for line in stored[1:]]
    for command in (("measure", "hearts"), ("segment", "scans/hearts.csv", "-o", "hearts")):
        assert cli(*command)[0] == 0
        rows = read_rows(Path("hearts/measures.csv"))
        assert [
            (r["case"], r["subject"], r["My Note"], r["Change"], r["corrected"]) for r in rows
        ] == [
            ("001", "007", "seen 001", "-12,5", "yes"),
            ("ED", "008", "seen ED", "-12,5", "no"),
            ("ES", "008", "seen ES", "-12,5", "yes"),
        ]
        for key in ("lv_ef_percent", "rv_esv_ml", "mass_g"):
            assert [float(row[key]) for row in rows] == [float(row[key]) for row in before]
    assert contents("hearts", names) == edited
    scan = read_volume("scans/exam")
    renewed, drawn = (read_label(f"hearts/001.ES.seg.{end}", like=scan) for end in ("dcm", "nrrd"))
    np.testing.assert_array_equal(renewed.array, drawn.array)


def test_the_row_of_another_programs_mask_stays_and_is_not_doubled(cli):
    (before,) = read_rows(table := Path("measured/measures.csv"))
    for given in (["measured"], ["scans/theirs.nii.gz", "-o", "measured"]):
        assert cli("measure", *given)[0] == 0
        (row,) = read_rows(table)
        assert [row[key] for key in ("lv_ef_percent", "My Note", "Change")] == [
            before["lv_ef_percent"],
            "seen theirs",
            "-12.5",
        ]
