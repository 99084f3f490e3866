"""Masks have the values of the user's labels."""

import json

import numpy as np
import pytest
from PIL import Image

import medisent
from medisent import MedisentError, Volume
from medisent.data.manifests.classes import classes_text, parse_cell, parse_classes
from medisent.io.pictures import read_mask, write_mask
from tests import label_files as files
from tests.bodies import AFFINE, as_mr, kidneys, write_bodies
from tests.data.test_choices import planned
from tests.data.test_profile import finding
from tests.helpers import TINY, read_rows, save, write_rows

INDICES = kidneys(np.random.default_rng(0))


def manifest_with(folder, *cells):
    """Write a subject for each `classes` cell, whose label has that cell's first two values."""
    rows = read_rows(write_bodies(folder, kidneys, count=len(cells)))
    for row, cell in zip(rows, cells, strict=True):
        values = [0, *(given[0] for given in parse_classes(cell).values()), 0]
        save(folder / row["label"], np.take(values, INDICES).astype(np.int32), AFFINE)
        row["classes"] = cell
    return write_rows(folder / "m.csv", rows)


def test_a_mask_has_the_labels_values_with_gaps_and_over_255(tmp_path):
    manifest = manifest_with(tmp_path, "right=600 left=3", "right=600 left=3")
    run = medisent.train("unet", manifest, tmp_path / "run", overrides=TINY)
    model = finding(run, np.take([0, 2, 1], INDICES))
    mask = model.segment(Volume(as_mr(INDICES, np.random.default_rng(0)), AFFINE))
    assert (mask.classes, mask.array.dtype) == ({"left": 3, "right": 600}, np.uint16)
    np.testing.assert_array_equal(mask.array, np.take([0, 600, 3], INDICES))
    assert min(mask.doubts[0].dice.values()) > 0.99
    scored = medisent.evaluate(manifest, model, split="all")
    assert scored.scores["dice"].tolist() == [1] * 4
    assert "left = 3, right = 600" in (run / "docs/README.md").read_text()
    metadata = json.loads((run / "configs/metadata.json").read_text())
    assert metadata["network_data_format"]["outputs"]["pred"]["channel_def"]["600"] == "right"


@pytest.mark.parametrize("value", [200, 600])
def test_a_pictures_mask_has_the_values_too(tmp_path, value):
    array = np.array([[0, 3], [value, 0], [3, 3]], np.uint16)[..., None]
    write_mask(tmp_path / "a.png", Volume(array, AFFINE, classes={"a": value, "b": 3}))
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), array[..., 0].T)
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png").array, array)


@pytest.mark.parametrize(
    ("cells", "given", "values"),
    [
        (["a=5 b=3"], {"data__classes": "a"}, {"a": 5}),
        (["a=16711680 b=3"], {}, {"a": 1, "b": 3}),
        (["a=1 b=2", "a=3 b=2"], {}, {"a": 1, "b": 2}),
        (["a=2+7 b=4", "a=4 b=2"], {}, {"a": 2, "b": 4}),
        (["a=1 c=2", "b=1 c=2"], {}, {"a": 1, "c": 2, "b": 3}),
        (["a=1+4 b=2", "c=1"], {}, {"c": 1, "b": 2, "a": 4}),
        (["a=5 b=3"], {"data__class_values": {"A": 3}}, {"b": 1, "a": 3}),
        (["a=5 b=3"], {"data__class_values": {}}, {"a": 1, "b": 2}),
    ],
)
def test_a_class_is_renumbered_only_if_it_has_no_value_of_its_own(tmp_path, cells, given, values):
    data = planned(manifest_with(tmp_path, *cells), **given).data
    assert list(data.mask_values().items()) == list(values.items())


def test_a_new_numbering_is_printed_and_a_wrong_one_refused(tmp_path, cli):
    manifest = manifest_with(tmp_path, "a=1 b=2", "a=3 b=2")
    assert "{a: 1, b: 2} a: no single" in " ".join(cli("plan", manifest)[1].split())
    for values, words in (({"c": 1}, "names 'c'"), ({"a": 1, "b": 1}, "a value of its own")):
        with pytest.raises(MedisentError, match=words):
            planned(manifest, data__class_values=values)


def test_named_segments_keep_their_files_values(tmp_path):
    label = files.seg_nrrd(tmp_path / "a.seg.nrrd", files.HEART, values=[7, 20, 4])
    row = {"subject": 1, "image": files.nifti(tmp_path / "a.nii", files.SCAN), "label": label}
    data = planned(write_rows(tmp_path / "m.csv", [row])).data
    assert data.mask_values() == {"rv": 4, "lv": 7, "myo": 20}


def test_names_that_differ_in_a_sign_are_two_classes():
    classes = parse_classes("Node+ = 1+3, node-=2")
    assert classes == {"node+": (1, 3), "node-": (2,)} == parse_classes(classes_text(classes))
    classes, naming = parse_cell("node=pelvic++aortic+ tumour=gtv+")
    assert (list(classes), sorted(naming.values.values())) == (["node", "tumour"], [1, 1, 2])
