"""From exams to the table and the pages, and again after a correction."""

import shutil

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
from playwright.sync_api import expect
from pydicom.sr.codedict import codes as codes_of

from medisent import read_label, read_volume
from medisent.apps.segmentation.model import Segmenter
from medisent.cli.main import main
from medisent.io.volume import Doubt
from medisent.results.folder import ResultsFolder
from medisent.results.index import index_page
from tests.dicom_files import PRIVATE, export, images
from tests.hearts import as_mask, beating, phantom_cine
from tests.helpers import assert_same_in_world, read_rows, save, write_rows
from tests.results.edits import edit_mask, erase
from tests.results.pages import contour_box, open_page


@pytest.fixture(scope="module")
def segmented(tmp_path_factory):
    """A DICOM cine, a stack of its middle slices, and an exam that fails."""
    folder, scan = tmp_path_factory.mktemp("cohort"), phantom_cine()[0]
    files = images(scan.array, scan.affine, PatientSize=1.8, PatientWeight=80, NominalInterval=960)
    for index, file in enumerate(files):
        file.TriggerTime = index % 6 * 160
    export(folder / "a", files)
    save(folder / "b.nii", scan.array[:, :, 2:5], scan.affine)
    (folder / "c.zip").write_text("damaged")
    rows = [
        {"subject": "007", "case": "a", "image": "a", "group": "=HCM", "weight_kg": "45"},
        {"subject": "008", "case": "=b &amp;#1", "image": "b.nii", "group": "", "weight_kg": ""},
        {"subject": "009", "case": "c", "image": "c.zip", "group": "", "weight_kg": ""},
    ]
    with pytest.raises(SystemExit, match="1"):
        main(["segment", str(write_rows(folder / "m.csv", rows)), "-o", str(folder / "out")])
    return folder


@pytest.fixture
def out(segmented, tmp_path):
    return shutil.copytree(segmented / "out", tmp_path / "out")


def row_of(out):
    return read_rows(out / "measures.csv")[0]


def test_measures_have_intervals_until_the_mask_is_corrected(out, cli):
    row = row_of(out)
    for name in ("lv_ef_percent", "rv_esv_ml", "mass_g"):
        assert float(row[f"{name}_low"]) < float(row[name]) < float(row[f"{name}_high"])
    ends = [float(row[f"lv_ef_percent_{end}"]) for end in ("low", "high")]
    assert "({:.0f} to {:.0f})".format(*ends) in (out / "a.html").read_text()
    assert f">{float(row['expected_dice']):.2f}<" in (out / "index.html").read_text()
    cli("measure", out)
    assert row_of(out) == row
    erase(out / "a.nii.gz")
    cli("measure", out)
    assert {row_of(out)[key] for key in ("expected_dice", "mass_g_low", "slices_to_check")} == {""}


def test_the_row_says_who_and_what_and_the_mask_has_its_time(out):
    row = row_of(out)
    texts = [row[key] for key in ("subject", "group", "series", "corrected", "papillary")]
    assert (texts, row["model"].split()[0]) == (
        ["007", "'=HCM", "1", "no", "blood"],
        "cardiac_cine",
    )
    assert [float(row[key]) for key in ("heart_rate_bpm", "bsa_m2", "frame_ms")] == [62.5, 1.5, 160]
    header = nib.load(out / "a.nii.gz").header
    assert (header.get_zooms()[3], header.get_xyzt_units()) == (160, ("mm", "msec"))
    copy = read_volume(out / "images/a_image.nii.gz")
    assert_same_in_world(copy, phantom_cine()[0].array.astype(np.int16), phantom_cine()[0].affine)
    texts = "".join(path.read_text() for path in out.rglob("*") if path.suffix in (".json", ".csv"))
    assert not [word for word in PRIVATE if word in texts]


def test_a_corrected_mask_is_measured_again_and_outlives_any_rerun(out, segmented, cli):
    before, (_, other) = row_of(out), read_rows(out / "measures.csv")
    pages = {path: path.read_bytes() for path in out.glob("*.html")}
    mask = read_volume(out / "a.nii.gz")
    erase(out / "a.nii.gz")
    assert cli("measure", out)[0] == 0
    after, lost = (
        row_of(out),
        (mask.array[:, :, 0, 1] == 3).sum() * abs(np.linalg.det(mask.affine)) / 1000,
    )
    assert (after["corrected"], after["subject"], after["bsa_m2"]) == ("yes", "007", "1.5")
    assert float(before["lv_edv_ml"]) - float(after["lv_edv_ml"]) == pytest.approx(lost, abs=0.01)
    assert read_rows(out / "measures.csv")[1] == other
    changed = {path.name for path, content in pages.items() if path.read_bytes() != content}
    assert changed == {"a.html", "index.html"}
    for more in ([], ["--overwrite", "--dicom-seg"]):
        text = cli("segment", segmented / "m.csv", "-o", out, *more)[1]
        assert (row_of(out), "a is kept" in text) == (after, bool(more))
    report = highdicom.sr.srread(out / "a.sr.dcm")
    left, right = report.content.get_image_measurement_groups()
    found = {m.name.meaning: m.value for m in left.get_measurements()}
    assert found["Left Ventricular ED Volume"] == float(after["lv_edv_ml"])
    assert right.get_measurements()[-1].value == float(after["rv_ef_percent"])
    assert (report.ContentTemplateSequence[0].TemplateIdentifier, report.PatientID) == (
        "1500",
        "MRN4711",
    )


def test_a_frame_that_was_corrected_in_slicers_file_counts(out, segmented, cli):
    command, before = ("segment", segmented / "m.csv", "-o", out, "--seg-nrrd"), row_of(out)
    cli(*command)
    erase(out / "a.ES.seg.nrrd")
    assert cli("measure", out / "a.nii.gz")[0] == 0
    after = row_of(out)
    assert (after["corrected"], after["lv_edv_ml"]) == ("yes", before["lv_edv_ml"])
    assert float(after["lv_esv_ml"]) < float(before["lv_esv_ml"])
    cli(*command, "--overwrite")
    assert row_of(out) == after


def test_phases_by_hand_and_papillary_muscles_stay_until_they_are_changed(out, cli):
    before = row_of(out)
    assert cli("measure", out, "--ed", 0, "--es", 3)[0] == 2
    assert cli("measure", out / "a.nii.gz", "--ed", 0, "--es", 6)[0] == 2
    assert cli("measure", out / "a.nii.gz", "--ed", 0, "--es", 3, "--papillary", "muscle")[0] == 0
    assert cli("measure", out)[0] == 0
    keys = "ed_frame", "rv_es_frame", "phases_set", "papillary", "corrected"
    assert [row_of(out)[key] for key in keys] == ["0", "3", "by hand", "muscle", "no"]
    assert (
        cli("measure", out / "a.nii.gz", "--ed", "auto", "--es", "auto", "--papillary", "blood")[0]
        == 0
    )
    assert row_of(out) == before


def test_another_programs_mask_is_a_heart_once_its_classes_are_named(tmp_path, cli):
    path = save(
        tmp_path / "other.nii.gz",
        np.array([0, 3, 2, 1], np.uint8)[beating()],
        as_mask(beating()).affine,
    )
    assert cli("measure", path, "-o", tmp_path / "plain")[0] == 0
    assert [row["class"] for row in read_rows(tmp_path / "plain/volumes.csv")][:2] == [
        "class_1",
        "class_2",
    ]
    assert cli("measure", tmp_path, "--classes", "lv=1 myo=2 rv=3", "-o", tmp_path / "out")[0] == 0
    assert round(float(row_of(tmp_path / "out")["lv_ef_percent"])) == 64


def test_an_exam_that_runs_out_of_memory_beside_another_gets_a_turn_alone(
    segmented, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("medisent.apps.cardiac.writer.CardiacWriter.at_once", 2)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    segment, refusals = Segmenter.segment, [MemoryError()]

    def scarce(self, scan):
        if refusals:
            raise refusals.pop()
        return segment(self, scan)

    monkeypatch.setattr(Segmenter, "segment", scarce)
    assert (
        cli("segment", segmented / "a", segmented / "b.nii", "-o", tmp_path, "--no-report")[0] == 0
    )
    assert [row["case"] for row in read_rows(tmp_path / "measures.csv")] == ["a", "b"]


def test_a_correction_that_shrinks_ed_is_measured_and_exported_as_a_persons(
    segmented, cli, tmp_path
):
    out = tmp_path / "out"
    cli("segment", segmented / "a", "-o", out, "--dicom-seg", "--rtstruct")
    before = row_of(out)
    frames = [int(before[key]) for key in ("ed_frame", "es_frame")]
    mask = erase(out / "a.nii.gz", slice(2), frames)
    cavity = (mask == 3).sum((0, 1, 2))
    assert cavity.argmax() != frames[0]
    assert cli("measure", out)[0] == 0
    ejected = 100 * (1 - cavity[frames[1]] / cavity[frames[0]])
    assert float(row_of(out)["lv_ef_percent"]) == pytest.approx(ejected, abs=1e-3)
    scan = read_volume(segmented / "a")
    for ending in ("seg", "rtstruct"):
        exported = read_label(out / f"a.ED.{ending}.dcm", like=scan)
        np.testing.assert_array_equal(exported.array, mask[..., frames[0]])
    segment = pydicom.dcmread(out / "a.ED.seg.dcm").SegmentSequence[2]
    codes = segment.SegmentAlgorithmType, segment.SegmentedPropertyTypeCodeSequence[0].CodeValue
    assert codes == ("SEMIAUTOMATIC", "87878005")
    left = highdicom.sr.srread(out / "a.sr.dcm").content.get_image_measurement_groups()[0]
    edv, esv, _, fraction, *_ = left.get_measurements()
    assert (edv.name in codes_of.cid3468, esv.name in codes_of.cid3469) == (True, True)
    assert fraction.value == pytest.approx(ejected, abs=1e-3)


def test_dicom_files_that_cannot_be_renewed_are_removed(segmented, cli, tmp_path):
    exam = shutil.copytree(segmented / "a", tmp_path / "a")
    cli("segment", exam, "-o", out := tmp_path / "out", "--dicom-seg", "--no-report")
    shutil.rmtree(exam)
    erase(out / "a.nii.gz", 1, int(row_of(out)["es_frame"]))
    assert "run `segment` on the scan again" in cli("measure", out)[1]
    assert {"a.ES.seg.dcm", "a.sr.dcm"}.isdisjoint(path.name for path in out.iterdir())
    assert (out / "a.ED.seg.dcm").exists()


def test_a_corrected_case_with_flags_comes_before_the_unflagged(out, cli):
    edit_mask(out / "a.nii.gz", lambda array: array[:, :, 3].fill(0))
    records = ResultsFolder(out).records
    records["=b &amp;#1"].measured.flags = []
    cli("measure", out)
    records["a"] = ResultsFolder(out).records["a"]
    page = index_page(records.values(), [])
    assert page.index(">a</a>") < page.index(">=b ")


def test_in_a_browser_the_cohort_sorts_and_leads_to_a_cine_that_plays(out, page):
    page.goto((out / "index.html").as_uri())
    names = page.locator("tbody td:nth-child(2)")
    expect(names).to_have_text(["=b &amp;#1", "a"])  # the cut stack first
    expect(page.locator(".notice")).to_contain_text("c failed")
    assert page.evaluate("[...document.images].map((picture) => picture.naturalWidth)") == [64, 64]
    for expected in (["=b &amp;#1", "a"], ["a", "=b &amp;#1"]):
        page.get_by_role("button", name="LV EDV").click()
        expect(names).to_have_text(expected)
    page.get_by_role("link", name="#1").click()
    expect(page.locator(".notice").first).to_be_visible()
    page.get_by_role("link", name="Next case").click()
    expect(page.locator("h1")).to_have_text("a")

    part = open_page(page, out / "a.html")
    page.get_by_role("button", name="ED", exact=True).click()
    expect(part("frame-text")).to_contain_text("1, 160 ms, ED")
    page.get_by_title("1 base").click()
    expect(part("slice-text")).to_have_text("1 of 8, base")
    part("slice").fill("3")
    full = np.ptp(contour_box(page, 2)[:, 0])
    page.get_by_role("button", name="ES", exact=True).click()
    mask = read_volume(out / "a.nii.gz").array
    widths = [np.ptp(np.nonzero(mask[:, :, 2, n] == 3)[0]) + 1 for n in (1, 4)]
    assert np.ptp(contour_box(page, 2)[:, 0]) / full == pytest.approx(
        widths[1] / widths[0], abs=0.06
    )
    page.get_by_role("button", name="Play").click()
    expect(part("frame")).not_to_have_value("4")
    expect(page.locator("#bullseye path")).to_have_count(16)


def test_in_a_browser_a_doubted_slice_and_the_right_ventricles_frames_are_offered(out, page, cli):
    results = ResultsFolder(out)
    record = results.records["a"]
    record.prediction.doubts = [Doubt({}, {}, [7] * (frame == 4)) for frame in range(6)]
    results.save(record)
    edit_mask(
        out / "=b &amp;#1.nii.gz",
        lambda array: np.putmask(
            array[..., 3], array[..., 3] == 1, array[..., 3] * (np.arange(3) == 0)
        ),
    )
    (out / "a.html").unlink()
    cli("measure", out)
    part = open_page(page, out / "a.html")
    expect(part("slice-text")).to_contain_text("7 of 8")
    expect(page.get_by_title("doubts this slice")).to_have_count(1)
    page.get_by_role("button", name="ED", exact=True).click()
    expect(page.get_by_title("doubts this slice")).to_have_count(0)
    part = open_page(page, out / "=b &amp;#1.html")
    page.get_by_role("button", name="RV-ES").click()
    expect(part("frame")).to_have_value("3")
