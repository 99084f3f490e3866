import json
import runpy
import shutil
import subprocess
import sys

import highdicom
import numpy as np
import pytest

from medisent import MedisentError, read_label, read_volume
from medisent.data.manifests.importers.write import write_manifest
from medisent.data.manifests.manifest import read_manifest
from medisent.metrics import segmentation_scores

pytestmark = [pytest.mark.realdata, pytest.mark.filterwarnings("ignore::medisent.MedisentWarning")]


@pytest.mark.parametrize("folder", ["cases", "samples"])
def test_awkward_inputs(shared, folder):
    checks = runpy.run_path(shared / "inputs/check_cases.py")

    def load(image, label=None):
        volume = read_volume(image)
        volume = read_label(label, like=volume) if label else volume
        return volume.array, volume.affine

    assert checks["check"](load, shared / "inputs" / folder) == []
    assert checks["check_pairs"](load, shared / "inputs" / folder) == []


@pytest.mark.parametrize("folder", ["cases", "samples"])
def test_labels_and_exams_as_people_bring_them(shared, folder):
    exams = shared / "inputs/exams"
    done = subprocess.run(
        [sys.executable, exams / "check.py", exams / folder], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stdout.decode()


def test_metric_cases(shared):
    for name, case in json.loads((shared / "inputs/metric_cases.json").read_text()).items():
        masks = np.zeros((2, *case["shape"]), bool)
        for mask, key in zip(masks, ("prediction_boxes", "reference_boxes"), strict=True):
            for x0, x1, y0, y1, z0, z1 in case[key]:
                mask[x0:x1, y0:y1, z0:z1] = True
        scores = segmentation_scores(*masks, case["spacing_mm"])
        for key, found in zip(
            ("dice", "hd_mm", "hd95_mm", "assd_mm", "surface_dice_2mm"), scores, strict=True
        ):
            if key in case:
                expected = np.nan if case[key] is None else case[key]
                assert found == pytest.approx(expected, abs=1e-6, nan_ok=True), (name, key)


def test_another_programs_segs(shared, tmp_path):
    folder = shared / "inputs/samples/seg"
    for name in ("17136", "17166", "17196"):  # the fourth slice lies 20 cm away
        shutil.copy(folder / "source-ct" / name, tmp_path)
    image = read_volume(tmp_path)
    label = read_label(folder / "seg_image_ct_binary.dcm", like=image)
    sources = [frames[0].sop_uid for frames in image.header.frames]
    other = highdicom.seg.segread(folder / "seg_image_ct_binary.dcm")
    np.testing.assert_array_equal(
        label.array.T, other.get_pixels_by_source_instance(sources)[..., 0]
    )
    with pytest.raises(MedisentError, match="overlap"):
        read_label(folder / "seg_image_ct_binary_overlap.dcm", like=image)


def test_the_real_cine_gives_a_seg_for_each_phase(shared, run, cli, tmp_path):
    cine = shared / "data/sunnybrook-dicom"
    image = read_volume(cine)
    assert image.array.shape == (256, 256, 10, 20)
    options = (
        "--dicom-seg",
        "--phases",
        "all",
        "--set",
        "model.flips=false",
        "--set",
        "model.window=256",
    )
    assert cli("segment", cine, "-o", tmp_path, "--model", run, *options)[0] == 0
    mask = read_volume(tmp_path / "SCD0000301_cine.nii.gz")
    assert len(list(tmp_path.glob("*.seg.dcm"))) == 20
    label = read_label(tmp_path / "SCD0000301_cine.frame07.seg.dcm", like=image)
    assert label.frame == 7
    assert label.array.any()
    np.testing.assert_array_equal(label.array, mask.array[..., 7])


def test_the_acdc_importer_finds_the_same_rows(shared, tmp_path):
    write_manifest("acdc", shared / "data/acdc", tmp_path / "m.csv", columns={})
    ours, theirs = (
        {
            (r.subject, r.image, r.label, r.phase, r.attributes["group"], str(r.classes))
            for r in read_manifest(path)
        }
        for path in (tmp_path / "m.csv", shared / "data/acdc/manifest.csv")
    )
    assert ours == theirs
    assert read_volume(min(ours)[1]).spacing_mm == (1.5625, 1.5625, 10)
