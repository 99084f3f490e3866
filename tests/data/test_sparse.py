"""Telling a label that skips slices from thin structures in a row."""

import numpy as np
import pytest

import medisent
from medisent import MedisentError, MedisentWarning
from medisent.data.manifests.checks import check_manifest
from tests.helpers import save, write_rows

X, Y, Z = np.indices((24, 24, 30))
SPINE = (np.hypot(X - 12, Y - 12) < 6) & (Z < 30)
DISCS = SPINE & (Z % 6 == 3)
NOISE = np.random.default_rng(0).normal(100, 5, SPINE.shape)


def manifest(folder, image, label=DISCS, **cells):
    """Beside it lies a mask of the whole spine."""
    affine = np.diag([1.0, 1.0, 3.0, 1.0])
    save(folder / "masks/scan.nii", SPINE.astype(np.uint8), affine)
    row = {
        "subject": "a",
        "image": save(folder / "scan.nii", image, affine),
        "label": save(folder / "gt.nii", label.astype(np.uint8), affine),
    }
    return write_rows(folder / "m.csv", [row | cells])


def dice_of_the_spine(path):
    return medisent.evaluate(path, masks=path.with_name("masks")).scores["dice"].item()


@pytest.mark.parametrize(
    ("image", "cells"),
    [(NOISE + 60 * SPINE + 90 * DISCS, {}), (NOISE + 60 * SPINE, {"sparse": "No"})],
)
def test_discs_that_show_in_the_image_are_scored_on_every_slice(tmp_path, image, cells):
    assert dice_of_the_spine(manifest(tmp_path, image, **cells)) == pytest.approx(2 / 7)


@pytest.mark.parametrize(
    ("image", "label", "cells"),
    [
        (NOISE + 60 * SPINE, DISCS, {}),
        (NOISE, DISCS, {"sparse": "yes"}),
        (NOISE, SPINE & (Z == 9), {"sparse": "1"}),
    ],
)
def test_a_structure_that_goes_on_is_scored_where_it_is_drawn(tmp_path, image, label, cells):
    with pytest.warns(MedisentWarning, match="every few slices"):
        assert dice_of_the_spine(manifest(tmp_path, image, label, **cells)) == 1


@pytest.mark.parametrize("image", [NOISE, NOISE + 150 * SPINE + 50 * DISCS])
def test_where_the_image_does_not_decide_the_manifest_is_asked(tmp_path, image):
    (problem,) = check_manifest(path := manifest(tmp_path, image)).problems
    assert "`sparse` column" in problem
    with pytest.raises(MedisentError, match="`sparse` column"):
        dice_of_the_spine(path)
    assert "yes, no or nothing" in check_manifest(manifest(tmp_path, image, sparse="2")).problems[0]
