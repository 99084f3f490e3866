import numpy as np
import pydicom
import pytest

from medisent import MedisentError, Volume, read_volume
from medisent.apps.cardiac.choosing import choose_cine
from medisent.apps.cardiac.coverage import exam_flags
from medisent.io.discovery import find_scans
from tests.dicom_files import export, images
from tests.exams import ACROSS, LONG, THIRD, other_scans, plane, renumbered, spoilt, write_exams
from tests.helpers import assert_same_in_world, ramp, read_rows
from tests.results.edits import erase

pytestmark = pytest.mark.filterwarnings("ignore::medisent.MedisentWarning")
AFFINE, CINE = plane(ACROSS, THIRD), ramp((6, 5, 8, 5))


def slices_of(files, phases=5):
    return [files[start : start + phases] for start in range(0, len(files), phases)]


def test_each_way_to_export_a_cine_gives_all_of_it_and_nothing_else(tmp_path):
    found = find_scans(write_exams(tmp_path, slices_of(images(CINE, AFFINE))), series=choose_cine)
    assert [scan.name for scan in found] == ["blocks", "named", "per_slice", "retake", "zipped"]
    for scan in found:
        assert_same_in_world(volume := scan.read(), CINE, AFFINE)
        assert not exam_flags(volume)
    assert "latest complete one of 2" in found[1].scan.reason


@pytest.mark.parametrize("fault", ["shorter", "lost slice", "lost phase"])
def test_a_later_stack_is_taken_only_if_it_is_complete(tmp_path, fault):
    later = renumbered(spoilt(images(CINE, AFFINE)), 20, CardiacNumberOfImages=5, SequenceName="b")
    del later[{"shorter": slice(10), "lost slice": slice(10, 15), "lost phase": 12}[fault]]
    export(tmp_path, images(CINE, AFFINE, series=10) + later)
    assert_same_in_world(read_volume(tmp_path, series=choose_cine), CINE, AFFINE)


def test_a_stack_that_was_planned_again_is_not_shuffled_into_the_first(tmp_path):
    moved = AFFINE.copy()
    moved[:3, 3] += 3 * LONG
    files = images(0 * CINE, AFFINE, series=10, per_slice=True)
    export(tmp_path, files + images(CINE, moved, series=30, per_slice=True))
    assert_same_in_world(read_volume(tmp_path, series=choose_cine), CINE, moved)


def test_a_mirrored_heart_is_found_by_its_own_long_axes(tmp_path):
    mirror = np.diag([-1, 1, 1, 1])
    files = images(CINE, mirror @ AFFINE, series=10) + images(CINE, np.eye(4) * 9, series=20)
    for number, across in enumerate((ACROSS, THIRD), 1):
        files += images(CINE[:, :, :1], mirror @ plane(LONG, across), series=number)
    assert_same_in_world(
        read_volume(export(tmp_path, files), series=choose_cine), CINE, mirror @ AFFINE
    )


def test_no_cine_and_blocks_that_do_not_join_are_refused_and_an_axial_one_is_flagged(tmp_path):
    others = other_scans(slices_of(images(CINE, AFFINE)))
    with pytest.raises(MedisentError, match="is a cine of 3 or more"):
        read_volume(
            export(tmp_path / "a", [f for f in others if f.SeriesNumber not in (91, 92)]),
            series=choose_cine,
        )
    axial = read_volume(
        export(tmp_path / "b", [f for f in others if f.SeriesNumber != 92]), series=choose_cine
    )
    assert exam_flags(axial)[0].startswith("Doubtful view")
    apart = AFFINE.copy()
    apart[:3, 3] += 5.5 * AFFINE[:3, 2]
    export(
        tmp_path / "c", images(CINE[:, :, :4], AFFINE) + images(CINE[1:, :, 4:], apart, series=2)
    )
    with pytest.raises(MedisentError, match="in blocks"):
        read_volume(tmp_path / "c", series=choose_cine)


@pytest.mark.parametrize("per_slice", [False, True])
def test_the_headers_count_shows_a_stack_that_lacks_its_end(tmp_path, per_slice):
    files = images(CINE, AFFINE, per_slice=per_slice, ImagesInAcquisition=40)
    assert not exam_flags(read_volume(export(tmp_path / "whole", files)))
    (flag,) = exam_flags(read_volume(export(tmp_path / "cut", files[5:])))
    assert "count 40 in the acquisition, but 35" in flag
    assert not exam_flags(Volume(CINE, AFFINE))


@pytest.mark.realdata
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_five_exports_of_the_real_cine_are_its_one_case_beside_the_real_exam(shared, cli, tmp_path):
    cine = shared / "data/sunnybrook-dicom"
    slices = [[pydicom.dcmread(f.path) for f in s] for s in read_volume(cine).header.frames]
    inputs = write_exams(tmp_path / "cohort", slices), cine, shared / "data/cine-exam"
    code, said = cli("segment", *inputs, "-o", tmp_path / "out", "--no-report")
    assert (code, said.count("has the same voxels and geometry")) == (0, 5)
    plain, real = read_rows(tmp_path / "out/measures.csv")
    assert (plain["flags"], real["flags"][:9]) == ("", "Wide gaps")

    (mask,) = (tmp_path / "out").glob(f"{plain['case']}.nii.gz")
    array, frames = read_volume(mask).array, [int(plain[f"{p}_frame"]) for p in ("ed", "es")]
    areas = (array[..., frames] == 3).sum((0, 1))
    basal = max(np.flatnonzero(areas[:, 0])[[0, -1]], key=lambda index: areas[index, 0])
    erase(mask, basal, frames)
    cli("measure", mask, "--no-report")
    assert round(float(read_rows(tmp_path / "out/measures.csv")[0]["lv_ef_percent"]), 1) == 18.5


def test_the_message_for_a_missing_image_names_its_series(tmp_path):
    files = images(CINE, AFFINE, per_slice=True, CardiacNumberOfImages=25)  # every fifth is kept
    lost = files.pop(17)
    with pytest.raises(MedisentError, match=f"Export series {lost.SeriesNumber} again"):
        read_volume(export(tmp_path, files))
