"""Modalities as the channels of one scan: in a plan, a folder and Python."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import medisent
from medisent import MedisentError, Volume
from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import read_manifest
from medisent.inference.channel_files import rows_of_masks
from medisent.inference.inputs import find_inputs
from tests.bodies import AFFINE, BODY, as_ct, disc, lesion, write_bodies
from tests.data.test_choices import planned
from tests.data.test_suv import pet
from tests.dicom_files import export, images
from tests.helpers import TINY, read_rows, save, write_rows

LABEL = disc(20, 20).astype(np.uint8)
CT, PET = as_ct(LABEL, np.random.default_rng(99)).astype(np.float32), BODY + np.float32(4) * LABEL


def both(folder, names=("ct", "pet"), count=3):
    """Return the rows of CT and PET, which share each subject's label."""
    ct = read_rows(write_bodies(folder / "a", lesion, as_ct, count=count, modality=names[0]))
    uptake = write_bodies(folder / "b", lesion, lambda m, _: BODY + 4 * m, count=count)
    pairs = zip(ct, read_rows(uptake), strict=True)
    return [row for a, b in pairs for row in (a, a | {"image": b["image"], "modality": names[1]})]


@pytest.mark.parametrize("names", [("ct", "pet"), ("ct_0", "ct_1")])
def test_modalities_that_share_a_label_are_stacked_each_in_its_own_window(tmp_path, names):
    data = planned(write_rows(tmp_path / "m.csv", both(tmp_path, names))).data
    assert data.channels == list(names)
    (low, high), uptake = (data.channel_windows[name] for name in names)
    assert (0 < low < 40 < 65 < high < 110, uptake) == (True, (0, 6))


def test_a_dicom_channel_is_known_by_its_own_header(tmp_path):
    label = save(tmp_path / "gt.nii", LABEL, AFFINE)
    scans = {
        "a": export(tmp_path / "a", images(CT, AFFINE, Modality="CT")),
        "b": pet(tmp_path / "b"),
    }
    rows = [{"subject": 1, "image": scans[m], "label": label, "modality": m} for m in scans]
    data = planned(write_rows(tmp_path / "m.csv", rows)).data
    assert (data.channel_windows["b"], data.suv) == ((0, 6), True)


def test_where_stacking_is_in_doubt_the_plan_asks_and_its_advice_works(tmp_path):
    rows = both(tmp_path)
    coarse = save(tmp_path / "coarse.nii", PET[::2, ::2], AFFINE * [2, 2, 1, 1])
    copy = shutil.copy(rows[0]["label"], tmp_path / "copy.nii")
    for words, changed in {
        "1 of 3 labelled scans lack": rows[:-1],
        "name no `modality`": [row | {"modality": ""} for row in rows],
        "has no label": [row | {"label": ""} if row["modality"] == "pet" else row for row in rows],
        "different grids": [rows[0], rows[1] | {"image": coarse, "label": copy}],
    }.items():
        with pytest.raises(MedisentError, match=f"{words}.*data.stacked=false"):
            planned(write_rows(tmp_path / "m.csv", changed))
    assert planned(write_rows(tmp_path / "m.csv", rows), data__stacked=False).data.channels is None
    own = save(tmp_path / "own.nii", LABEL, AFFINE)
    apart = write_rows(tmp_path / "m.csv", [rows[0], rows[1] | {"label": own}])
    assert planned(apart).data.channels is None


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacked")
    manifest = write_rows(folder / "m.csv", both(folder))
    return medisent.load(medisent.train("unet", manifest, folder / "run", overrides=TINY))


def test_python_takes_a_dict_or_a_vector_image(stacked, tmp_path):
    ct, uptake = Volume(CT, AFFINE), Volume(PET, AFFINE)
    wanted, vector = (
        stacked.probabilities([ct, uptake]),
        sitk.Compose(ct.to_sitk(), uptake.to_sitk()),
    )
    sitk.WriteImage(vector, path := tmp_path / "both.mha")
    for scan in ({"PET": uptake, "ct": ct}, vector, path, Volume(np.stack([CT, PET], -1), AFFINE)):
        np.testing.assert_allclose(stacked.probabilities(scan), wanted, atol=1e-5)
    with pytest.raises(MedisentError, match="takes ct and pet"):
        stacked.segment({"ct": ct, "mr": uptake})
    with pytest.raises(MedisentError, match="The pet channel is CT"):
        stacked.segment([uptake, ct])


@pytest.mark.parametrize(
    "names",
    [
        ("x_CT", "x_pet", "x_seg"),
        ("x/ct", "x/pet", "x/dwi"),
        ("ct/x", "pet/x", None),
        ("x_0000", "x_0001", "x_0002"),
        ("imagesTs/x_0001", "imagesTs/x_0000", None),
    ],
)
def test_a_folders_files_are_joined_by_their_names(stacked, tmp_path, names):
    for name, array in zip(names, (CT, PET, LABEL), strict=True):
        if name:
            save(tmp_path / f"in/{name}.nii.gz", array, AFFINE)
    about = {"channel_names": {"0": "PET", "1": "CT"}}
    (tmp_path / "in/dataset.json").write_text(json.dumps(about))
    (scan,) = stacked.find([tmp_path / "in"])
    assert scan.row.case == "x"
    np.testing.assert_array_equal([volume.array for volume in scan.read(RowReader())], [CT, PET])


def test_a_pictures_colours_and_a_vector_images_components_are_channels(tmp_path):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    sitk.WriteImage(sitk.GetImageFromArray(pixels[None], isVector=True), tmp_path / "b.mha")
    for name, channels, order in (("a.png", "blue red", [2, 0]), ("b.mha", "x y z", [0, 1, 2])):
        (scan,) = find_inputs([tmp_path / name], channels.split())
        assert [volume.array.min() for volume in scan.read(RowReader())] == order


def test_segment_takes_such_a_folder_and_its_masks_are_found_for_scoring(stacked, cli, tmp_path):
    for name, array in {"x_ct": CT, "x_pet": PET, "x_seg": LABEL, "y_ct": CT}.items():
        save(tmp_path / f"in/{name}.nii.gz", array, AFFINE)
    run, masks = stacked.review.folder, tmp_path / "masks"
    code, text = cli("segment", tmp_path / "in", "-o", masks, "--model", run)
    assert (code, "needs this scan's 'pet' channel" in text) == (1, True)
    assert [path.name for path in masks.glob("*.nii.gz")] == ["x.nii.gz"]
    cli("manifest", "folders", tmp_path / "in", "-o", tmp_path / "m.csv")
    rows = read_manifest(tmp_path / "m.csv")
    assert [row.case for row in rows_of_masks(rows, masks) if row.label] == ["x"]
    (masks / "x.nii.gz").rename(masks / "x_ct.nii.gz")
    (row,) = (row for row in rows_of_masks(rows, masks, "pet") if row.label)
    assert (row.case, row.modality) == ("x_ct", "pet")


def test_a_corrected_mask_of_a_vector_image_becomes_the_label_of_its_channels(
    stacked, cli, tmp_path
):
    vector = sitk.Compose(*(Volume(array, AFFINE).to_sitk() for array in (CT, PET)))
    sitk.WriteImage(vector, tmp_path / "x.mha")
    out, run = tmp_path / "out", stacked.review.folder
    assert cli("segment", tmp_path / "x.mha", "-o", out, "--model", run)[0] == 0
    save(out / "x.nii.gz", LABEL, AFFINE)
    assert cli("manifest", "results", out, "-o", tmp_path / "m.csv")[0] == 0
    (scan,) = stacked.find([tmp_path / "m.csv"], split="train")
    np.testing.assert_array_equal([volume.array for volume in scan.read(RowReader())], [CT, PET])
    assert scan.row.label == out / "x.nii.gz"
    assert planned(tmp_path / "m.csv").data.channels == ["ct", "pet"]


def imported(cli, folder, *names):
    for name in names:
        save(folder / f"set/{name}.nii", LABEL, AFFINE)
    assert cli("manifest", "folders", folder / "set", "-o", folder / "m.csv")[0] == 0
    return read_manifest(folder / "m.csv")


@pytest.mark.parametrize(
    ("first", "second", "label", "modalities"),
    [
        ("{0}_flair", "{0}_t1", "{0}_seg", ["flair", "t1"]),
        ("{0}/{0}-t1c", "{0}/{0}-t2w", "{0}/{0}-seg", ["t1c", "t2w"]),
        ("{0}/ct", "{0}/uptake", "{0}/seg", ["ct", "uptake"]),
        ("ct/{0}", "pet/{0}", "labels/{0}", ["ct", "pet"]),
        ("images/{0}_fat", "images/{0}_water", "labels/{0}", ["fat", "water"]),
        ("images/{0}_0000", "images/{0}_0001", "labels/{0}", ["channel_0", "channel_1"]),
    ],
)
def test_a_folders_modalities_share_their_label(cli, tmp_path, first, second, label, modalities):
    names = [name.format(p) for p in ("p1", "p2") for name in (first, second, label)]
    found = [(r.subject, r.modality, r.label, r.domain) for r in imported(cli, tmp_path, *names)]
    assert sorted(found) == [
        (p, modality, tmp_path / f"set/{label.format(p)}.nii", "")
        for p in ("p1", "p2")
        for modality in modalities
    ]


def test_site_folders_are_domains_and_visits_are_phases(cli, tmp_path):
    scans = "oslo/p1_pre", "oslo/p1_post", "oslo/p2", "rome/p3", "rome/p4"
    rows = imported(cli, tmp_path, *(f"{s}_{end}" for s in scans for end in ("t1", "t2", "seg")))
    assert sorted((r.domain, r.subject, r.phase) for r in rows if r.modality == "t2") == [
        ("oslo", "oslo_p1", "POST"), ("oslo", "oslo_p1", "PRE"), ("oslo", "oslo_p2", ""),
        ("rome", "rome_p3", ""), ("rome", "rome_p4", ""),
    ]  # fmt: skip
