"""The viewer and the pages of any model, in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

import medisent
from medisent import Volume
from medisent.reports.page import Block, write_page
from medisent.reports.viewer import viewer_of
from medisent.results.folder import ResultsFolder
from tests.helpers import blob, oblique, read_rows, reorder, save, write_rows
from tests.results.pages import contour_box, open_page, screen


def shown(page, path, scan, mask, **options):
    viewer = viewer_of({"scan": scan}, {"Contours": mask}, **options)
    write_page(path, "", [Block("", viewer=viewer)], headline={})
    return open_page(page, path)


def head(order=(0, 1, 2), flips=(1, 1, 1)):
    """A CT cube of 120 mm, with a lesion of 24 mm at the patient's right, front and top."""
    label = np.zeros((120, 80, 20), np.uint8)
    label[84:108, 56:72, 14:18] = 1
    image = np.where(label, 60, 30).astype(np.int16)
    image[:6], image[6:9] = -1000, 2500
    affine = np.diag([1, 1.5, 6, 1])
    mask = Volume(*reorder(label, affine, order, flips), classes={"lesion": 1})
    return Volume(*reorder(image, affine, order, flips)), mask


@pytest.mark.parametrize(("order", "flips"), [((0, 1, 2), (1, 1, 1)), ((2, 0, 1), (-1, 1, -1))])
def test_each_plane_shows_the_lesion_in_its_place_and_size_in_mm(page, tmp_path, order, flips):
    shown(page, tmp_path / "a.html", *head(order, flips))
    for plane in range(3):  # right, front and top are all at the screen's upper left
        np.testing.assert_allclose(contour_box(page, 0, plane), [[0.1, 0.1], [0.3, 0.3]], atol=0.02)


def test_the_keyboard_moves_zooms_windows_and_hides(page, tmp_path):
    scan, mask = head()
    part = shown(page, tmp_path / "a.html", scan, mask, uncertainty=0.5 * mask.array)
    expect(part("slice-text")).to_have_text("15 of 20")

    def grey_at(x, y):
        pixels = screen(page)
        return pixels[int(y * len(pixels)), int(x * pixels.shape[1])]

    part("width").fill("80")
    part("level").fill("40")
    part("level").blur()
    assert [grey_at(0.2, 0.2)[0], grey_at(0.6, 0.6)[0]] == pytest.approx([191, 96], abs=14)
    for key, name, value in (("W", "width", "92.95"), ("L", "level", "45.58")):
        page.keyboard.press(key)
        expect(part(name)).to_have_value(value)
    page.keyboard.press("u")
    assert np.ptp(grey_at(0.2, 0.2)) > 100 > np.ptp(grey_at(0.6, 0.6))
    for key in "u+++":
        page.keyboard.press(key)
    np.testing.assert_allclose(
        contour_box(page, 0), 0.5 + np.array([[-0.195] * 2, [0.195] * 2]), atol=0.03
    )
    page.keyboard.press("1")
    assert not contour_box(page, 0).any()
    for key in ("1", "0", "ArrowDown"):
        page.keyboard.press(key)
    expect(part("slice-text")).to_have_text("14 of 20")
    assert not contour_box(page, 0).any()
    page.keyboard.press("p")
    expect(part("slice-text")).to_contain_text("of 80")


def test_a_large_noisy_scan_keeps_every_slice_and_its_smallest_lesion(page, tmp_path):
    noise = np.random.default_rng(0).integers(0, 100, (300, 300, 120), np.uint8)
    label = np.zeros(noise.shape, np.uint8)
    label[151, 151, 77] = 1
    affine = np.diag([1, 1, 3, 1])
    part = shown(
        page, tmp_path / "a.html", Volume(noise, affine), Volume(label, affine, classes={"a": 1})
    )
    expect(part("slice-text")).to_have_text("78 of 120")
    assert contour_box(page, 0).mean() == pytest.approx(0.5, abs=0.02)


def test_the_index_leads_through_the_cases_and_a_flag_to_its_slice(page, segment, cli, tmp_path):
    scans = [save(tmp_path / f"<b>{n}.nii", blob(n)[0], oblique((1.5, 1.5, 6))) for n in range(3)]
    segment(*scans, "--no-report")
    results = ResultsFolder(out := tmp_path / "out")
    for number, record in enumerate(results.records.values()):
        record.prediction.checks["expected_dice"] = (0.9, 0.95, 0.8)[number]
        record.prediction.flags = ["Odd: see slice 4."] * (number == 1)
        results.save(record)
    cli("measure", out)
    open_page(page, out / "index.html")
    page.locator("tbody a").first.click()
    expect(page.locator(".viewer")).to_have_attribute("data-ready", "")
    page.keyboard.press("PageDown")
    page.get_by_role("link", name="Show slice 4").click()
    expect(page.locator("[data-part=slice-text]")).to_have_text("4 of 4")
    for title in ("<b>2", "<b>0", "Results"):
        page.wait_for_load_state()
        page.keyboard.press("n")
        expect(page.locator("h1")).to_have_text(title)


def test_an_evaluation_lists_all_cases_and_counts_a_missed_one(page, blobs, tmp_path):
    rows = read_rows(blobs)
    for row in rows:
        label = medisent.read_volume(row["label"])
        save(
            tmp_path / f"theirs/{row['subject']}.nii",
            label.array * (row["subject"] != "s6"),
            label.affine,
        )
    manifest = write_rows(tmp_path / "brains.csv", rows)
    for split in ("all", "test"):
        medisent.evaluate(
            manifest,
            masks=tmp_path / "theirs",
            output_dir=tmp_path / "e",
            split=split,
            overwrite=True,
        )
    assert sorted(path.stem for path in (tmp_path / "e/cases").iterdir()) == ["s5", "s6", "s7"]
    open_page(page, tmp_path / "e/report.html")
    expect(page.get_by_text("the masks in theirs on brains.csv. Split: test.")).to_be_visible()
    expect(page.locator(".headline b")).to_have_text(["0.667", "0.000", "2", "3"])
    for _ in range(2):
        page.get_by_role("button", name="HD95").click()
    page.locator(".sortable a").first.click()
    expect(page.locator("h1")).to_have_text("s6")
    expect(page.get_by_label("Reference")).to_be_checked()
