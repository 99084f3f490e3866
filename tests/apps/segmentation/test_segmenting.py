import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import medisent
from medisent import MedisentError, Volume, read_label, read_volume
from medisent.data import grid
from medisent.metrics.segmentation import dice
from tests.dicom_files import PRIVATE, enhanced, export, images
from tests.helpers import TINY, assert_same_in_world, blob, oblique, reorder, save, write_rows

AFFINE = oblique((1.5, 1.5, 6.0), 40)
IMAGE, LABEL = blob(40)


def names(folder):
    return sorted(p.name for p in folder.iterdir() if p.name.endswith((".nii.gz", ".seg.dcm")))


def test_it_segments_an_unseen_scan(model):
    mask = model.segment(Volume(IMAGE, AFFINE))
    assert (mask.classes, mask.array.dtype) == ({"myo": 1, "lv": 2}, np.uint8)
    assert min(dice(mask.array == value, value == LABEL) for value in (1, 2)) > 0.85


@given(order=st.permutations([0, 1, 2]), flips=st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_the_mask_does_not_depend_on_the_files_axis_order(model, order, flips):
    turned = Volume(*reorder(IMAGE, AFFINE, order, flips))
    mask = model.segment(turned)
    assert mask.array.shape == turned.array.shape
    assert_same_in_world(mask, model.segment(Volume(IMAGE, AFFINE)).array, AFFINE)


def test_a_finer_scan_gets_its_mask_on_its_own_grid(model):
    image, label = (
        ndimage.zoom(a, (2, 3, 1), order=0, grid_mode=True, mode="nearest") for a in (IMAGE, LABEL)
    )
    mask = model.segment(Volume(image * 9.5, AFFINE / [2, 3, 1, 1]))
    assert dice(mask.array == 2, label == 2) > 0.85


def test_a_cine_gives_one_4d_mask_and_threads_share_a_model(model):
    frames = [Volume(blob(seed)[0], AFFINE) for seed in range(41, 45)]
    mask = model.segment(Volume(np.stack([frame.array for frame in frames], -1), AFFINE))
    with ThreadPoolExecutor(4) as pool:
        singles = [single.array for single in pool.map(model.segment, frames)]
    np.testing.assert_array_equal(mask.array, np.stack(singles, -1))


def test_clean_up_is_a_setting(run):
    pair = Volume(np.concatenate([IMAGE, blob(41, radius=4)[0]]), AFFINE)
    for keep, parts in ((True, 1), (False, 2)):
        mask = medisent.load(run, overrides={"model.largest_component": keep}).segment(pair)
        assert ndimage.label(mask.array == 2)[1] == parts


@pytest.mark.parametrize(
    ("scan", "words"),
    [
        (Volume(IMAGE * 0, AFFINE), "blank"),
        (IMAGE, "wrap it as Volume"),
        ([Volume(IMAGE, AFFINE)] * 2, "takes one image"),
        (Volume(IMAGE, AFFINE * [1e-3, 1e-3, 1e-3, 1]), "spacing and units"),
    ],
)
def test_scans_that_would_give_a_meaningless_mask_are_refused(model, scan, words):
    with pytest.raises(MedisentError, match=words):
        model.segment(scan)


def test_a_3d_ct_model_learns_from_the_second_of_two_channels(tmp_path):
    rows, affine = [], oblique((1.5, 1.5, 2.0))
    for seed in range(4):
        image, label = blob(seed, (32, 28, 8))
        noise = np.random.default_rng(seed).integers(0, 400, image.shape, np.int16)
        row = {"subject": seed, "split": "train" if seed else "test"}
        rows.append(
            row | {"modality": "a", "image": save(tmp_path / f"{seed}a.nii", noise, affine)}
        )
        turned = save(tmp_path / f"{seed}b.nii", *reorder(image, affine, (1, 0, 2), (1, -1, 1)))
        rows.append(
            row
            | {
                "modality": "b",
                "image": turned,
                "label": save(tmp_path / f"{seed}.nii", label, affine),
            }
        )
    overrides = TINY | {
        "model.spatial_dims": 3,
        "data.patch_size": [24, 24, 8],
        "data.channels": "a,b",
        "data.normalisation": "window",
        "data.window": [0, 400],
        "training.steps": 60,
        "training.batch_size": 2,
        "training.learning_rate": 0.02,
    }
    manifest = write_rows(tmp_path / "m.csv", rows)
    run = medisent.train("unet", manifest, tmp_path / "run", overrides=overrides)
    scores = medisent.evaluate(manifest, run).scores
    assert scores["class"].tolist() == ["class_1", "class_2"]
    assert scores["dice"].min() > 0.7
    with pytest.raises(MedisentError, match="takes a and b"):
        medisent.load(run).segment(tmp_path / "0a.nii")


@pytest.fixture
def segment(cli, run, tmp_path):
    return lambda *arguments: cli("segment", *arguments, "-o", tmp_path / "out", "--model", run)


def test_a_batch_carries_on_past_a_bad_scan_and_keeps_namesakes_apart(segment, tmp_path):
    scans = [save(tmp_path / f"in/{n}/t1.nii.gz", blob(n)[0], AFFINE) for n in (1, 2)]
    save(tmp_path / "in/1/t1_gt.nii.gz", LABEL, AFFINE)
    (tmp_path / "in/bad.nii.gz").write_bytes(scans[0].read_bytes()[:900])
    (tmp_path / "in/._bad.nii.gz").write_text("litter")
    code, text = segment(tmp_path / "in")
    assert (code, names(tmp_path / "out")) == (1, ["1_t1.nii.gz", "2_t1.nii.gz"])
    assert "bad.nii.gz: the file is truncated" in text
    assert dice(read_volume(tmp_path / "out/2_t1.nii.gz").array == 2, blob(2)[1] == 2) > 0.85
    assert segment(tmp_path / "in/bad.nii.gz")[0] == 2


def test_a_rerun_skips_finished_masks_but_never_passes_off_a_stale_one(segment, tmp_path):
    scan, mask = save(tmp_path / "a.nii", IMAGE, AFFINE), tmp_path / "out/a.nii.gz"
    assert segment(tmp_path)[0] == 0
    stamp = mask.stat().st_mtime_ns
    code, text = segment(tmp_path)
    assert (code, f"Wrote 0 masks to {mask.parent}; 1 were there already.\n" in text) == (0, True)
    assert "or with other settings" in segment(scan, "--set", "model.flips=no")[1]
    assert mask.stat().st_mtime_ns == stamp
    assert segment(scan, "--overwrite")[0] == 0
    assert (renewed := mask.stat().st_mtime_ns) != stamp
    assert segment(save(scan, blob(1)[0], AFFINE), "--overwrite")[0] == 0  # another scan, same path
    assert (len(names(mask.parent)), mask.stat().st_mtime_ns) == (2, renewed)


def test_a_mask_never_replaces_its_own_scan(segment, tmp_path):
    scan = save(tmp_path / "out/a.nii.gz", IMAGE, AFFINE)
    assert segment(scan, "--overwrite")[0] == 2
    np.testing.assert_array_equal(read_volume(scan).array, IMAGE)


def test_a_full_disk_leaves_no_half_written_mask(segment, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    code, text = segment(save(tmp_path / "a.nii", IMAGE, AFFINE))
    assert (code, "No space left" in text, names(tmp_path / "out")) == (2, True, [])


def test_a_dicom_cine_gives_segs_at_ed_and_es_and_names_no_patient(segment, cli, run, tmp_path):
    cine = np.stack([blob(7, radius=radius)[0] for radius in (5, 6.5, 5, 3.5)], -1)
    folder = export(tmp_path / "exam", images(cine, AFFINE, per_slice=True))
    code, text = segment(folder, "--dicom-seg")
    assert (code, names(tmp_path / "out")) == (
        0,
        ["exam.ED.seg.dcm", "exam.ES.seg.dcm", "exam.nii.gz"],
    )
    image, mask = read_volume(folder), read_volume(tmp_path / "out/exam.nii.gz")
    rows = []
    for phase, frame in (("ED", 1), ("ES", 3)):
        seg = tmp_path / f"out/exam.{phase}.seg.dcm"
        np.testing.assert_array_equal(read_label(seg, like=image).array, mask.array[..., frame])
        rows.append(
            {"subject": 1, "image": folder, "label": seg, "classes": "myo=1 lv=2", "frame": frame}
        )

    manifest = write_rows(tmp_path / "m.csv", rows)
    text += (
        cli("evaluate", manifest, "--model", run, "-o", tmp_path / "scores")[1]
        + cli("check", folder)[1]
    )
    assert "all 1.000" in text
    medisent.train("unet", manifest, tmp_path / "run", overrides=TINY)
    written = [path for name in ("scores", "run") for path in (tmp_path / name).rglob("*.*")]
    everything = b"".join(path.read_bytes() + bytes(path) for path in written) + text.encode()
    assert not [word for word in PRIVATE if word.encode() in everything]
    assert "drawn on frame 1" in cli("check", write_rows(manifest, [rows[0] | {"frame": 0}]))[1]

    shutil.rmtree(tmp_path / "out")
    assert segment(folder, "--dicom-seg", "--phases", "all")[0] == 0
    assert len(names(tmp_path / "out")) == 5


def test_each_study_of_a_folder_is_a_scan_and_several_series_need_a_choice(segment, cli, tmp_path):
    export(tmp_path / "in/one", images(IMAGE, AFFINE, PatientID="1"))
    export(tmp_path / "in/two", images(IMAGE + 2, AFFINE) + images(IMAGE + 1, AFFINE, series=4))
    code, text = segment(tmp_path / "in")
    assert (code, names(tmp_path / "out"), "with --series" in text) == (1, ["one.nii.gz"], True)
    assert "series 4: MR" in cli("check", tmp_path / "in/two")[1]
    assert segment(tmp_path / "in/two", "--series", "4")[0] == 0
    assert segment(tmp_path / "in/two", "--series", "all")[0] == 0
    assert names(tmp_path / "out")[1:] == ["two.nii.gz", "two_series1.nii.gz"]  # series 4 is `two`


def test_studies_that_share_a_folder_are_named_after_their_files(segment, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a", "b"):
        whole = enhanced(images(IMAGE + ord(name), AFFINE, PatientID=name))
        whole.save_as(tmp_path / f"in/{name}.dcm", enforce_file_format=True)
    assert segment(tmp_path / "in")[0] == 0
    assert names(tmp_path / "out") == ["in_a.nii.gz", "in_b.nii.gz"]


def test_segs_are_never_guessed_or_left_stale(segment, tmp_path):
    folder = export(tmp_path / "still", images(np.stack([IMAGE, IMAGE], -1), AFFINE))
    code, text = segment(folder, "--dicom-seg")
    assert (code, "ED and ES are unknown" in text, len(names(tmp_path / "out"))) == (0, True, 3)
    assert segment(folder, "--dicom-seg")[0] == 0
    (tmp_path / "out/still.nii.gz").unlink()
    assert segment(folder)[0] == 0
    assert names(tmp_path / "out") == ["still.nii.gz"]
    code, text = segment(save(tmp_path / "a.nii", IMAGE, AFFINE), "--dicom-seg")
    assert (code, "not read from any" in text, "a.nii.gz" in names(tmp_path / "out")) == (
        1,
        True,
        True,
    )


def test_a_scan_that_runs_out_of_memory_spares_the_rest(cli, run, tmp_path, monkeypatch):
    def resize(array, shape):
        return torch.empty(2**60, dtype=torch.uint8) if shape[2] == 3 else real(array, shape)

    real = grid.resize
    monkeypatch.setattr(grid, "resize", resize)
    save(tmp_path / "in/a.nii", IMAGE[..., :3], AFFINE)
    save(tmp_path / "in/b.nii", IMAGE, AFFINE)
    code, text = cli("segment", tmp_path / "in", "--model", run, "-o", tmp_path / "out")
    assert (code, "a: ran out of memory" in text) == (1, True)
    assert names(tmp_path / "out") == ["b.nii.gz"]
