"""What a heart's row takes from its manifest, its sidecar and its other phase."""

import json

import nibabel as nib
import numpy as np
import pytest

from tests.hearts import AFFINE, beating
from tests.helpers import blob, oblique, read_rows, save, write_rows
from tests.results.edits import erase

GRID = oblique((1.5, 1.5, 6.0))


def segmented(cli, run, folder, rows):
    assert (
        cli("segment", write_rows(folder / "m.csv", rows), "-o", folder / "out", "--model", run)[0]
        == 0
    )
    return read_rows(folder / "out/measures.csv")


def visits(folder, names):
    """ED and ES of two visits, on one grid."""
    phases = [("ED", 7), ("ES", 5), ("ED", 6), ("ES", 3)]
    return [
        {
            "subject": "a",
            "phase": phase,
            "image": save(folder / f"{name}.nii", blob(1, radius=radius)[0], GRID),
        }
        for name, (phase, radius) in zip(names, phases, strict=True)
    ]


def assert_paired(rows):
    for ed, es in (rows[:2], rows[2:]):
        fraction = 100 * (1 - float(es["lv_ml"]) / float(ed["lv_ml"]))
        assert [float(row["lv_ef_percent"]) for row in (ed, es)] == pytest.approx(
            [fraction] * 2, abs=0.1
        )


@pytest.mark.parametrize(
    "names", [("v1_ED", "v1_ES", "v2_ED", "v2_ES"), ("1/w", "1/x", "2/y", "2/z")]
)
def test_ed_and_es_pair_within_a_visit_and_a_correction_reaches_both(cli, run, tmp_path, names):
    rows = segmented(cli, run, tmp_path, visits(tmp_path, names))
    assert_paired(rows)
    erase(tmp_path / f"out/{rows[1]['case']}.nii.gz")
    cli("measure", tmp_path / f"out/{rows[1]['case']}.nii.gz")
    assert_paired(after := read_rows(tmp_path / "out/measures.csv"))
    page = (tmp_path / f"out/{rows[0]['case']}.html").read_text()
    assert after[0]["lv_ef_percent"] != rows[0]["lv_ef_percent"]
    assert f"<b>{float(after[0]['lv_ef_percent']):.0f}%</b>" in page
    assert all(flag.partition(":")[0] in page for flag in after[0]["flags"].split(" | "))


def test_visits_that_nothing_tells_apart_are_flagged_until_the_manifest_does(cli, run, tmp_path):
    rows = visits(tmp_path, "wxyz")
    found = segmented(cli, run, tmp_path, rows)
    assert {(row["lv_ef_percent"], "Ambiguous visit" in row["flags"]) for row in found} == {
        ("", True)
    }
    rows = [
        row | {"Visit": n // 2, "weight_kg": "95,5", "height_m": "1,8", "lv_ef_percent": 55}
        for n, row in enumerate(rows)
    ]
    assert_paired(found := segmented(cli, run, tmp_path, rows))
    assert float(found[0]["bsa_m2"]) == pytest.approx((95.5 * 180 / 3600) ** 0.5, abs=1e-3)
    assert found[0]["manifest_lv_ef_percent"] == "55"


def with_step(path, array, affine, step_s, repetition_s):
    image = nib.Nifti1Image(array, affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = step_s
    nib.save(image, path)
    path.with_suffix(".json").write_text(json.dumps({"RepetitionTime": repetition_s}))
    return path


@pytest.mark.parametrize(
    ("step_s", "repetition_s", "frame_ms"),
    [(0.004, 9, ""), (0.06, 0.06, ""), (0.06, 0.004, "60.0")],
)
def test_a_time_step_counts_if_it_makes_a_beat_and_is_no_repetition_time(
    cli, tmp_path, step_s, repetition_s, frame_ms
):
    path = with_step(tmp_path / "a.nii", beating()[::2, ::2], AFFINE, step_s, repetition_s)
    cli("measure", path, "--classes", "rv=1 myo=2 lv=3", "--no-report")
    (row,) = read_rows(tmp_path / "measures.csv")
    assert (row["frame_ms"], bool(row["peak_ejection_ml_s"])) == (frame_ms, bool(frame_ms))


def test_a_manifests_heart_rate_beats_a_niftis_time_step(cli, run, tmp_path):
    cine = np.stack([blob(1, radius=radius)[0] for radius in (6, 5, 4, 5)], -1)
    path = with_step(tmp_path / "a.nii", cine, GRID, 0.3, 0.004)
    (row,) = segmented(cli, run, tmp_path, [{"subject": "a", "image": path, "heart_rate_bpm": 75}])
    assert (row["frame_ms"], row["heart_rate_bpm"]) == ("200.0", "75.0")
