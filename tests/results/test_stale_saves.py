"""An editor or a spreadsheet saves what it opened before the folder changed."""

import json
import shutil

import numpy as np

import medisent
from medisent.data.manifests.manifest import read_manifest
from tests.bodies import AFFINE, lesion
from tests.data.test_suv import SUV, pet
from tests.helpers import TINY, blob, oblique, read_rows, save, write_rows
from tests.results.edits import edit_mask, erase, rewrite_table

GRID = oblique((1.5, 1.5, 6.0))


def opened(path):
    """Return the file as an editor holds it in memory."""
    return shutil.copy(path, path.parent.with_name(path.name))


def paint_a_corner(array):
    array[:2, :2, 0] = 1


def test_an_es_file_stays_with_its_frame_after_es_has_moved(cli, run, tmp_path):
    cine = np.stack([blob(1, radius=radius)[0] for radius in (7, 6, 4, 3, 5)], -1)
    out, scan = tmp_path / "out", save(tmp_path / "h.nii", cine, GRID)
    assert cli("segment", scan, "-o", out, "--model", run, "--seg-nrrd")[0] == 0
    at_frame_3 = opened(out / "h.ES.seg.nrrd")
    assert cli("measure", out, "--ed", 0, "--es", 1)[0] == 0
    edited = edit_mask(at_frame_3, paint_a_corner, out / "h.ES.seg.nrrd")
    assert cli("measure", out)[0] == 0
    predicted = medisent.read_volume(out / "h.nii.gz").array
    rows = [row for row in read_rows(out / "volumes.csv") if row["class"] == "myo"]
    wanted = [(edited if n == 3 else predicted[..., n]) == 1 for n in range(5)]
    assert [int(row["voxels"]) for row in rows] == [mask.sum() for mask in wanted]
    assert "Unmeasured correction" in read_rows(out / "measures.csv")[0]["flags"]


def test_an_export_from_before_a_correction_does_not_cancel_it(segment, cli, tmp_path):
    out = tmp_path / "out"
    segment(save(tmp_path / "a.nii", blob(1)[0], GRID), "--seg-nrrd")
    earlier = opened(out / "a.seg.nrrd")
    erase(out / "a.nii.gz", slices=2)
    cli("measure", out)
    renewed = shutil.copy(out / "a.seg.nrrd", tmp_path / "b.seg.nrrd")
    edit_mask(renewed, paint_a_corner, out / "a.seg.nrrd")
    assert cli("measure", out)[0] == 0
    edit_mask(earlier, paint_a_corner, out / "a.seg.nrrd")
    code, said = cli("measure", out)
    assert (code > 0, "both corrected" in said) == (True, True)


def test_an_older_table_erases_no_note_and_an_added_row_stays(segment, cli, tmp_path):
    out = tmp_path / "out"
    segment(save(tmp_path / "a.nii", blob(1)[0], GRID))
    added = {"case": "a", "class": "my_roi", "volume_ml": "12"}
    rewrite_table(out / "volumes.csv", lambda rows: [rows[0] | {"note": "bob"}, rows[1], added])
    cli("measure", out)
    rewrite_table(out / "volumes.csv", lambda rows: [row | {"note": ""} for row in rows])
    assert "'bob', is kept" in cli("measure", out)[1]
    assert json.loads((out / "records/a.json").read_text())["erased_cells"][0][2] == "bob"
    assert added.items() <= read_rows(out / "volumes.csv")[-1].items()


def test_a_correction_on_every_other_slice_is_flagged(segment, cli, tmp_path):
    segment(save(tmp_path / "a.nii", blob(1, (32, 28, 8))[0], GRID))
    erase(tmp_path / "out/a.nii.gz", slices=slice(1, None, 2))
    cli("measure", tmp_path / "out")
    assert "Skipped slices: myo and lv" in read_rows(tmp_path / "out/volumes.csv")[0]["flags"]


def test_a_pet_whose_dicom_has_moved_is_listed_in_suv(cli, tmp_path):
    label = save(tmp_path / "label.nii", lesion(np.random.default_rng(0)).astype(np.uint8), AFFINE)
    row = {"subject": "a", "image": pet(tmp_path / "a"), "label": label}
    run = medisent.train(
        "unet", write_rows(tmp_path / "m.csv", [row]), tmp_path / "run", None, TINY
    )
    cli("segment", tmp_path / "a", "-o", tmp_path / "out", "--model", run)
    shutil.rmtree(tmp_path / "a")
    cli("manifest", "results", tmp_path / "out", "-o", tmp_path / "r.csv")
    (listed,) = read_manifest(tmp_path / "r.csv")
    assert listed.modality == "pet"
    np.testing.assert_allclose(
        np.sort(medisent.read_volume(listed.image).array, None), np.sort(SUV, None), atol=0.01
    )
