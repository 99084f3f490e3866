"""The trained bundle. It has never seen a phantom, but finds the phantom's heart."""

import json
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import medisent
from medisent import MedisentError, Volume, read_volume
from medisent.bundle.render import rendered
from medisent.catalogue.bundles import DEFAULT_MODEL, read_recipe
from medisent.catalogue.settings import check_settings
from medisent.metrics.segmentation import dice
from tests.dicom_files import export, images
from tests.hearts import phantom_cine
from tests.helpers import TINY, provenance, read_rows, write_blobs, write_rows


@pytest.fixture(scope="module")
def trained():
    return medisent.load("cardiac_cine", "cpu")


@pytest.fixture(scope="module")
def mask(trained):
    return trained.segment(phantom_cine()[0])


def kinds(mask):
    return {flag.split(":")[0] for flag in mask.flags}


def test_the_bundle_is_current_small_and_states_its_terms(trained):
    for file, text in rendered("cardiac_cine").items():
        assert (DEFAULT_MODEL / file).read_text() == text, "run `make bundles`"
    recipe = check_settings(trained.settings.bundle, read_recipe("cardiac_cine")).values()
    for key, value in recipe["model"].items():
        assert value in (None, trained.settings.values()["model"][key]), key
    assert (DEFAULT_MODEL / "models/model.pt").stat().st_size < 10_000_000
    about = provenance(DEFAULT_MODEL)
    assert (about["weights_sha256"], about["domains"]) == ([trained.weights_sha256], ["siemens"])
    for file in ("LICENSE", "docs/README.md", "configs/metadata.json", "../../README.md"):
        text = (DEFAULT_MODEL / file).read_text()
        assert ("CC BY-NC-SA 4.0" in text, "Bernard" in text) == (True, True), file


def test_it_finds_the_phantoms_phases_and_ejection_fraction(mask):
    label = phantom_cine()[1]
    assert min(dice(mask.array == value, label.array == value) for value in (1, 2, 3)) > 0.75
    found, true = medisent.measure(mask), medisent.measure(label)
    assert found[:2] == true[:2] == (1, 4)
    assert found.lv_ef_percent == pytest.approx(true.lv_ef_percent, abs=6)


def test_a_cine_has_the_masks_of_its_frames_on_the_plain_path(small_heart):
    mask = medisent.load(small_heart, "cpu").segment(phantom_cine()[0])
    plain = medisent.load(small_heart, "cpu", overrides={"model.fast": False, "model.flags": 0})
    array = np.stack([plain.segment(phantom_cine()[0].at(n)).array for n in range(6)], -1)
    scores = [dice(mask.array == value, array == value) for value in (1, 2, 3)]
    assert (np.mean(scores) >= 0.999, min(scores) >= 0.998) == (True, True), scores


def test_faulty_scans_are_flagged(small_heart):
    model, scan = medisent.load(small_heart, "cpu"), phantom_cine()[0].at(1)
    blanked = scan.array * (np.arange(8) != 3)
    noise = np.random.default_rng(0).random(scan.array.shape)
    for array, affine, kind in [
        (scan.array, scan.affine, None),
        (blanked, scan.affine, "Skipped slice"),
        (noise, scan.affine, "Missing structure"),
        (scan.array[..., 2:3], scan.affine, "Implausible volumes"),
        (np.concatenate([scan.array] * 2), scan.affine, "Split structure"),
    ]:
        found = kinds(model.segment(Volume(array, affine)))
        assert kind in found if kind else found == {"Cut stack"}  # the phantom fills its stack


def test_the_style_flag_follows_the_runs_own_range(small_heart, tmp_path):
    scan, label = (volume.at(1) for volume in phantom_cine())
    enhanced = replace(scan, array=np.where(label.array > 1, scan.array // 4, scan.array))
    usual, odd = (medisent.load(small_heart, "cpu").segment(volume) for volume in (scan, enhanced))
    assert odd.checks["style_distance"] > max(usual.checks["style_distance"], 1)
    assert "Unfamiliar style" in kinds(odd)
    path = shutil.copytree(small_heart, tmp_path / "run") / "models/styles.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_sha256": "other"}))
    checks = medisent.load(tmp_path / "run").segment(enhanced).checks
    assert set(checks) == set(odd.checks) - {"style_distance"}


def test_a_network_that_goes_by_brightness_is_unsteady(run):
    model, scan = medisent.load(run, "cpu"), phantom_cine()[0].at(1)
    model.network.forward = lambda x: 9 * torch.cat([0.5 - x, 0 * x - 9, x - 0.5], 1)
    assert "Unsteady mask" in kinds(model.segment(replace(scan, array=scan.array**2.0)))


def test_a_run_with_enough_hearts_keeps_their_styles(tmp_path):
    manifest = write_blobs(tmp_path, ("train",) * 30)
    run = medisent.train("sdnet", manifest, tmp_path / "run", None, TINY | {"data.validation": 0})
    assert len(medisent.load(run).review.styles.mean) == 16


def test_dicom_in_and_mask_measures_and_report_out(mask, tmp_path):
    """In a process of its own, to show what it imports."""
    scan = phantom_cine()[0]
    export(tmp_path / "exam <i>", images(scan.array, scan.affine))
    code = (
        "import sys; from medisent.cli.main import app\n"
        "app(['segment', 'exam <i>', '-o', 'out', '--dicom-seg'], standalone_mode=False)\n"
        "print(sorted({'monai', 'matplotlib', 'ignite', 'torchio', 'pandas'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"[]", done.stderr
    written = read_volume(next((tmp_path / "out").glob("*.nii.gz")))
    assert dice(written.array > 0, mask.array > 0) > 0.999
    (row,) = read_rows(tmp_path / "out/measures.csv")
    for name, value in medisent.measure(written)._asdict().items():
        assert float(row[name]) == pytest.approx(value, abs=1e-3)
    assert (row["flags"], int(row["flag_count"])) == (" | ".join(written.flags), len(mask.flags))
    page = (tmp_path / "out/exam <i>.html").read_text()
    assert ("<canvas" in page, "<i>" in page) == (True, False)
    assert f"{medisent.measure(written).lv_ef_percent:.0f}%" in page
    assert len(list((tmp_path / "out").glob("*.E[DS].seg.dcm"))) == 2


def test_batches_add_to_the_table_and_pair_ed_with_es(cli, small_heart, tmp_path):
    scan, out = phantom_cine()[0], tmp_path / "out"
    mask, into = (
        medisent.load(small_heart, "cpu").segment(scan),
        ("-o", out, "--model", small_heart),
    )
    path, rows = scan.save(tmp_path / "cine.nii.gz"), []
    for phase, frame in (("ED", 4), ("ES", 1)):  # the wrong way round, for a negative fraction
        rows.append({"subject": "a", "image": path, "phase": phase, "frame": frame})
    manifest = write_rows(tmp_path / "m.csv", rows)
    assert cli("segment", manifest, *into, "--no-report")[0] == 0
    first = read_rows(out / "measures.csv")
    expected = medisent.measure(mask.at(4), mask.at(1)).lv_ef_percent
    assert [float(row["lv_ef_percent"]) for row in first] == pytest.approx([expected] * 2, abs=1)
    assert all("Implausible" in row["flags"] for row in first)
    assert not list(out.glob("*.html"))

    ramp = Volume(np.indices((40, 40, 3))[0] * 1.0, scan.affine)
    for _ in range(2):
        code, text = cli("segment", ramp.save(tmp_path / "=ramp.nii", overwrite=True), *into)
        *earlier, last = read_rows(out / "measures.csv")
        assert (code, "Missing structure" in text, earlier) == (0, True, first)
        assert (last["lv_ml"], last["lv_ef_percent"], last["case"][0] != "=") == ("0.0", "", True)
    assert cli("segment", manifest, *into)[0] == 0
    assert (read_rows(out / "measures.csv")[:2], len(list(out.glob("*.html")))) == (first, 4)

    (out / "measures.csv").write_text("my own table")
    code, text = cli("segment", manifest, *into)
    assert (code, (out / "measures.csv").read_text()) == (2, "my own table"), text


def test_one_model_serves_threads_and_leaves_the_process_as_it_was(trained):
    def state():
        numbers = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return *numbers, torch.get_num_threads(), torch.is_grad_enabled(), warnings.filters[:]

    cine, before = phantom_cine()[0], state()
    scans = [replace(cine, array=cine.array[n:, :, 2:5, n : n + 2]) for n in range(4)]
    alone = [medisent.load("cardiac_cine", "cpu").segment(scan) for scan in scans]
    with ThreadPoolExecutor(4) as pool:
        for one, other in zip(alone, pool.map(trained.segment, scans), strict=True):
            np.testing.assert_array_equal(one.array, other.array)
            assert (one.flags, one.checks) == (other.flags, other.checks)
    assert state() == before


@pytest.mark.parametrize("frames", [1, slice(2)], ids=["3D", "4D"])
def test_simpleitk_images_go_in_and_out(trained, tmp_path, frames):
    scan = replace(phantom_cine()[0], array=phantom_cine()[0].array[..., frames])
    image = sitk.ReadImage(scan.save(tmp_path / "scan.nii"))
    mask = trained.segment(image)
    np.testing.assert_allclose(mask.affine, scan.affine, atol=1e-3)
    assert dice(mask.array > 0, trained.segment(scan).array > 0) > 0.999
    ours, theirs = mask.to_sitk(), sitk.ReadImage(mask.save(tmp_path / "mask.nii"))
    np.testing.assert_array_equal(*map(sitk.GetArrayFromImage, (ours, theirs)))
    for read in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(ours, read)() == pytest.approx(getattr(theirs, read)(), abs=1e-3)


def test_a_bare_array_and_a_colour_image_are_refused(trained):
    with pytest.raises(MedisentError, match="has no voxel size"):
        trained.segment(np.ones((9, 9, 3)))
    with pytest.raises(MedisentError, match="colour"):
        trained.segment(sitk.Image([9, 9], sitk.sitkVectorUInt8, 3))


@pytest.mark.realdata
def test_the_published_scores_hold_on_acdc(trained, shared):
    result = medisent.evaluate(shared / "data/acdc/manifest.csv", trained)
    assert result.summary["dice"].iloc[-1] > 0.905
    # The shipped weights are 3.3 points off, as their model card says.
    assert result.agreement.set_index("measure").loc["lv_ef_percent", "mean_absolute_error"] < 3.5
    assert (result.flags["flag_count"] > 0).mean() <= 0.2
