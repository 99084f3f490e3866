"""What a study would do, with no training."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from medisent import MedisentError
from medisent.catalogue.shorthands import value_of
from medisent.data.manifests.manifest import read_manifest
from medisent.resources import CONFIGS
from medisent.studies.design import StudyFile, read_design
from medisent.studies.folds import make_folds, write_rows
from tests import helpers


def rows_of(tmp_path, *lines, name="m.csv"):
    """Each line is `subject domain split`, and `-` at its end makes it unlabelled."""
    rows = [
        {"subject": s, "image": f"{s}{d}.nii", "label": "" if rest else "gt.nii", "domain": d}
        | {"split": split.strip("."), "centre": f"{d}{n % 2}"}
        for n, (s, d, split, *rest) in enumerate(map(str.split, lines))
    ]
    return read_manifest(helpers.write_rows(tmp_path / name, rows))


def folds_of(rows, **keys):
    folds = make_folds(rows, StudyFile(methods={"unet": {}}, **keys))
    return {f.name: ["".join(row.subject for row in part) for part in f[1:]] for f in folds}


@pytest.fixture
def vendors(tmp_path):
    lines = "a A train,b A val,c A test,d B train,e B test,f C train -,g C val,h D val,i D test"
    return rows_of(tmp_path, *lines.split(","))


def test_leaving_one_out_tests_all_of_it_and_trains_on_no_test_row(vendors):
    assert folds_of(vendors) == {
        "A": ["dfgh", "abc"], "B": ["abfgh", "de"], "C": ["abdh", "g"], "D": ["abdfg", "hi"],
    }  # fmt: skip
    assert folds_of(vendors, domains="d", train_on="train,val,test") == {"D": ["abcdefg", "hi"]}


def test_one_source(vendors):
    assert folds_of(vendors, protocol="one_source") == {"A": ["ab", "deghi"], "B": ["d", "abcghi"]}
    both = folds_of(vendors, protocol="one_source", domains="A", test_sources=True)
    assert both == {"A": ["ab", "cdeghi"]}


def test_in_the_official_split_no_unseen_vendor_validates(vendors):
    assert folds_of(vendors, protocol="official") == {"official": ["abdf", "cei"]}


def test_centres(vendors):
    assert folds_of(vendors, by="Centre", domains="A0") == {"A0": ["bdfgh", "ac"]}


def test_someone_scanned_at_two_sites_is_not_trained_on(tmp_path):
    rows = rows_of(tmp_path, "a A .", "a B .", "b A .", "c B .")
    assert folds_of(rows) == {"A": ["c", "ab"], "B": ["b", "ac"]}


def test_a_folds_manifest_keeps_two_people_of_one_id_apart(tmp_path):
    rows_of(tmp_path, "a A train", name="1.csv"), rows_of(tmp_path, "a B val", name="2.csv")
    rows = read_manifest([tmp_path / "1.csv", tmp_path / "2.csv"])
    write_rows(tmp_path / "f/m.csv", [replace(row, classes={"x": (1, 3)}) for row in rows])
    first, second = read_manifest(tmp_path / "f/m.csv")
    assert first.person != second.person
    assert second.image.resolve() == rows[1].image
    assert (second.split, second.classes) == ("val", {"x": (1, 3)})


@pytest.mark.parametrize("name", [path.stem for path in (CONFIGS / "studies").glob("*.yaml")])
def test_ready_studies_are_valid(name):
    design = read_design(name, {})
    bundle = design.methods[design.baseline].settings.bundle.name
    assert bundle in ("unet", "sdnet") or design.baseline == "plain"


def test_overrides_reach_every_method_and_beat_its_own_values(tmp_path):
    (path := tmp_path / "s.yaml").write_text(
        "training: {minutes: 9}\nlabelled: [0.5, 2, [x, y, z]]\nmethods:\n  unet:\n"
        "  more: {bundle: sdnet, data: {gin: 0.9}, training: {minutes: 3}}\n  dgnet:\n"
    )
    design = read_design(path, {"training.steps": "7", "methods": "more,unet", "seeds": "3,4"})
    assert (design.baseline, design.seeds) == ("more", [3, 4])
    assert design.levels == {"0.5": 0.5, "2": 2, "3": ["x", "y", "z"]}
    budgets = [method.settings.training for method in design.methods.values()]
    assert [(budget.minutes, budget.steps) for budget in budgets] == [(None, 7)] * 2
    assert value_of(design.methods["more"].settings.parts, "gin") == 0.9
    assert read_design(path, {"data.labelled": "1", "training.seed": 5})[-2:] == ({"1": 1}, [5])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "needs lines of"),
        ("seeds: [0]", "`methods` is missing"),
        ("methods: [unet]\nprotocl: official", "Did you mean 'protocol'"),
        ("methods: [sdnt]", "Did you mean 'sdnet'"),
        ("methods: {../x: {bundle: unet}}", "cannot name a folder"),
        ("methods: {unet: {data: {gni: 1}}}", "in the method 'unet': Unknown setting data.gni"),
        ("methods: {unet: {data: {labelled: 1}}}", "all methods share data.labelled"),
        ("methods: {a: {weights_of: b}}", "no method that this study trains"),
        ("methods: {unet: , a: {weights_of: unet, data: {gin: 1}}}", "set only model's"),
        ("methods: [unet]\nbaseline: sdnet", "the baseline 'sdnet' is no method"),
        ("methods: [unet]\nseeds: [1, 1]", "a value twice"),
        ("methods: [unet]\nlabelled: [50]", "asks for 50 subjects"),
        ("methods: [unet]\ndomains: [z]", "No row's `domain` is 'z'"),
        ("methods: [unet]\nby: vendor", "no column 'vendor'"),
        ("methods: {x: {masks: m}}\nlabelled: [1, 2]", "Put {labelled} into its path"),
        ("methods: {unet: , x: {masks: absent}}", "no such folder"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(blobs, tmp_path, cli, text, words):
    (tmp_path / "s.yaml").write_text(text)
    code, said = cli("study", tmp_path / "s.yaml", blobs, "-o", tmp_path / "out")
    assert (code, words in said, (tmp_path / "out").exists()) == (2, True, False), said


def test_rows_without_a_domain_and_single_domains_are_refused(tmp_path):
    rows = rows_of(tmp_path, "a A .", "b A .")
    with pytest.raises(MedisentError, match="needs two values"):
        folds_of(rows)
    with pytest.raises(MedisentError, match="row 3: its `domain` is empty"):
        folds_of([rows[0], replace(rows[1], domain="")])


def test_a_dry_run_prints_the_cost_and_writes_nothing(blobs, tmp_path, cli):
    (path := tmp_path / "s.yaml").write_text("methods: [unet, sdnet]\nseeds: [0, 1, 2]")
    options = "--dry-run", "--set", "training.minutes=5"
    code, said = cli("study", path, blobs, "-o", tmp_path / "out", *options)
    assert (code, (tmp_path / "out").exists()) == (0, False)
    assert "12 runs, 12 to do" in said
    assert "60 minutes" in said
    assert "Fold a: from b; tested on 4 of a." in said


def test_the_export_has_nnunets_layout_and_the_runs_own_labelled_subjects(blobs, tmp_path, cli):
    (path := tmp_path / "s.yaml").write_text("methods: [unet]\ndomains: [b]\nlabelled: [[s2]]")
    assert cli("study", path, blobs, "-o", tmp_path, "--export-nnunet")[0] == 0
    (folder,) = (tmp_path / "nnunet").iterdir()
    assert folder.name == "Dataset501_b_labelled1_seed0"
    names = {
        entry.name: sorted(f.name[:-7] for f in entry.iterdir()) for entry in folder.glob("*T[rs]")
    }
    assert names == {
        "imagesTr": ["s2_0000", "s4_0000"],
        "labelsTr": ["s2", "s4"],
        "imagesTs": ["s1_0000", "s3_0000", "s5_0000", "s7_0000"],
    }
    about = json.loads((folder / "dataset.json").read_text())
    assert (about["labels"], about["numTraining"]) == ({"background": 0, "myo": 1, "lv": 2}, 2)
    splits = json.loads((folder / "splits_final.json").read_text())
    assert splits == [{"train": ["s2"], "val": ["s4"]}]
    written, source = (
        nib.load(folder / "labelsTr/s2.nii.gz"),
        nib.load(blobs.parent / "s2_gt.nii.gz"),
    )
    np.testing.assert_array_equal(written.dataobj, source.dataobj)
    np.testing.assert_allclose(written.affine, source.affine, atol=1e-4)
    assert cli("study", path, blobs, "-o", tmp_path, "--export-nnunet")[0] == 2
