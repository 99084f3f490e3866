"""nnU-Net's folders, in and out. `benchmarks/nnunet_round_trip.py` asks its own evaluator."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medisent
from medisent import MedisentError, MedisentWarning
from medisent.data.manifests.classes import classes_text, parse_cell, parse_regions
from medisent.data.manifests.manifest import read_manifest
from medisent.inference.inputs import find_inputs
from tests.helpers import TINY, TRAINED, blob, read_rows, save
from tests.nnunet_folders import write_dataset


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regions")
    dataset = write_dataset(folder / "Dataset001_x", channels=("T1", "T2"), regions=True)
    short = TRAINED | {"training.steps": 120, "model.stem_stride": 1}
    return dataset, medisent.train("unet", dataset, folder / "run", overrides=short)


def test_regions_of_two_channels_go_in_and_out(regions, cli, tmp_path):
    dataset, run = regions
    assert medisent.load(run).channels == ["t1", "t2"]
    assert cli("segment", dataset / "imagesTs", "-o", tmp_path, "--model", run)[0] == 0
    assert sorted(p.name for p in tmp_path.glob("*.nii.gz")) == [
        "case_006.nii.gz",
        "case_007.nii.gz",
    ]
    mask, label = (voxels(f / "case_006.nii.gz") for f in (tmp_path, dataset / "labelsTs"))
    by_model, by_masks = (
        medisent.evaluate(dataset, **given).scores.query("case == 'case_006'").set_index("class")
        for given in ({"model": run}, {"masks": tmp_path})
    )
    volumes = pd.read_csv(tmp_path / "volumes.csv").query("case == 'case_006'").set_index("class")
    assert list(by_model.index) == ["whole_organ", "masses", "tumour"]
    for name, values in {"whole_organ": [1, 2, 3], "masses": [2, 3], "tumour": [2]}.items():
        found, true = (np.isin(each, values) & (label != 4) for each in (mask, label))
        dice = 2 * (found & true).sum() / (found.sum() + true.sum())
        assert by_model["dice"][name] == by_masks["dice"][name] == pytest.approx(dice)
        assert dice > 0.6
        assert volumes["voxels"][name] == np.isin(mask, values).sum()


def test_a_corrected_mask_keeps_its_regions_in_the_table_and_the_manifest(regions, cli, tmp_path):
    dataset, run = regions
    cli("segment", dataset / "imagesTs", "-o", out := tmp_path / "out", "--model", run)
    image = nib.load(path := out / "case_006.nii.gz")
    save(path, np.where(voxels(path) == 3, 0, voxels(path)).astype(np.uint8), image.affine)
    assert (
        cli("measure", out)[0] == cli("manifest", "results", out, "-o", tmp_path / "m.csv")[0] == 0
    )
    sizes = (
        pd.read_csv(out / "volumes.csv").query("case == 'case_006'").set_index("class")["voxels"]
    )
    assert sizes["masses"] == sizes["tumour"] > 0
    assert set(read_manifest(tmp_path / "m.csv")[0].regions) == {"whole_organ", "masses"}


def test_measure_takes_regions_of_any_mask(cli, tmp_path):
    save(tmp_path / "a.nii.gz", label := blob(0)[1])
    assert cli("measure", tmp_path, "--classes", "wall=1 core=2 both=wall+core")[0] == 0
    assert cli("measure", tmp_path)[0] == 0
    sizes = {row["class"]: int(row["voxels"]) for row in read_rows(tmp_path / "volumes.csv")}
    assert sizes == {
        "wall": (label == 1).sum(),
        "core": (label == 2).sum(),
        "both": (label > 0).sum(),
    }


@given(st.lists(st.frozensets(st.integers(1, 5), min_size=1), min_size=1, max_size=4, unique=True))
def test_any_entries_become_disjoint_classes_that_make_them_up_again(sets):
    text = " ".join(f"r{n}={'+'.join(map(str, values))}" for n, values in enumerate(sets))
    classes, regions = parse_cell(text)[0], parse_regions(text)
    assert sorted(v for values in classes.values() for v in values) == sorted(set().union(*sets))
    for number, values in enumerate(sets):
        parts = regions.get(name := f"r{number}", [name])
        assert {value for part in parts for value in classes[part]} == values
    again = classes_text(classes, regions=regions)
    assert (parse_cell(again)[0], parse_regions(again)) == (classes, regions)


@pytest.mark.parametrize(
    ("names", "cases"),
    [(["a_0000", "b_0000"], ["a", "b"]), (["scan_0000", "scan_0001"], ["scan_0000", "scan_0001"])],
)
def test_one_channels_number_is_dropped_unless_it_counts_scans(tmp_path, names, cases):
    for seed, name in enumerate(names):
        save(tmp_path / f"{name}.nii.gz", blob(seed)[0])
    assert [scan.row.case for scan in find_inputs([tmp_path], None)] == cases


def test_a_model_of_one_channel_takes_only_its_own(tmp_path):
    dataset = write_dataset(tmp_path, channels=("T1", "T2"), tests=1)
    (scan,) = find_inputs([dataset / "imagesTs"], ["t2"])
    assert (scan.row.case, scan.row.image.name) == ("case_006", "case_006_0001.nii.gz")


def test_the_number_gives_the_channel_of_a_case_that_is_named_after_one(tmp_path):
    for number in range(2):
        save(tmp_path / f"pat01_T2_000{number}.nii.gz", blob(number)[0])
    (scan,) = find_inputs([tmp_path], ["t2", "adc"])
    assert (scan.row.case, scan.problem) == ("pat01_T2", "")
    assert scan.row.extra[0].image.name == "pat01_T2_0001.nii.gz"


def test_the_dataset_key_lists_files_anywhere(tmp_path, monkeypatch):
    elsewhere, folder = write_dataset(tmp_path / "store", tests=0), tmp_path / "Dataset002_y"
    monkeypatch.setenv("STORE", str(elsewhere))
    files = {"images": ["../store/imagesTr/case_001_0000.nii.gz"]}
    listed = {"first": files | {"label": "$STORE/labelsTr/case_001.nii.gz"}}
    content = json.loads((elsewhere / "dataset.json").read_text()) | {"dataset": listed}
    folder.mkdir()
    (folder / "dataset.json").write_text(json.dumps(content))
    (row,) = read_manifest(folder)
    assert (row.case, row.image.exists(), row.label.exists()) == ("first", True, True)


def test_a_label_whose_image_is_lost_is_refused(tmp_path):
    (write_dataset(tmp_path) / "imagesTr/case_002_0000.nii.gz").unlink()
    with pytest.raises(MedisentError, match=r"case_002\.nii\.gz has no image"):
        read_manifest(tmp_path)


@pytest.mark.usefixtures("studies_in_process")
def test_folds_follow_the_given_splits_but_never_train_on_a_scored_subject(tmp_path):
    names = ["a", "b", "c", "d", "p_frame01", "p_frame12"]
    dataset, path = write_dataset(tmp_path / "d", names=names, tests=0), tmp_path / "splits.json"
    scored = ["a", "d"], ["b", "p_frame01"]
    splits = [{"train": [n for n in names if n not in val], "val": val} for val in scored]
    path.write_text(json.dumps(splits))
    with pytest.raises(MedisentError, match="has 2 folds, not 5"):
        medisent.train("unet", dataset, tmp_path / "run", overrides=TINY, folds=5, splits=path)
    with pytest.warns(MedisentWarning, match="both sides, such as p"):
        run = medisent.train(
            "unet", dataset, tmp_path / "run", overrides=TINY, folds=2, splits=path
        )
    found = [
        [[row["case"] for row in read_rows(run / f"folds/fold{n}/{part}.csv")] for n in (1, 2)]
        for part in ("train", "test")
    ]
    assert found == [[splits[0]["train"], ["a", "c", "d"]], list(scored)]


@pytest.mark.parametrize("protocol", ["official", "kfold"])
def test_an_imported_data_set_is_exported_with_its_channels_and_regions(
    regions, cli, tmp_path, protocol
):
    (design := tmp_path / "s.yaml").write_text(f"protocol: {protocol}\nmethods: [unet]")
    cli("manifest", "nnunet", regions[0], "-o", manifest := tmp_path / "m.csv")
    assert cli("study", design, manifest, "-o", tmp_path / "study", "--export-nnunet")[0] == 0
    exported = min((tmp_path / "study/nnunet").iterdir())
    before, after = (json.loads((f / "dataset.json").read_text()) for f in (regions[0], exported))
    name = min((exported / "labelsTr").iterdir()).name
    old, new = (voxels(folder / "labelsTr" / name) for folder in (regions[0], exported))
    assert len(after["channel_names"]) == 2
    assert len(after["regions_class_order"]) == 3
    for region, values in zip(before["labels"].values(), after["labels"].values(), strict=True):
        assert (np.isin(old, region) == np.isin(new, values)).all()
