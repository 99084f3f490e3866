"""Changing a structure's volume by a deformation."""

import numpy as np
import pytest
import torch

import medisent
from medisent import Volume
from medisent.apps.counterfactual.swelling import swelling
from medisent.fields import warp
from medisent.metrics.deformation import jacobian_determinant
from tests.helpers import blob, oblique, read_rows, save, write_rows


@pytest.mark.parametrize("ratio", [0.2, 2.5])
@pytest.mark.parametrize("dims", [2, 3])
def test_a_ball_gets_the_closed_form_radius_and_its_wall_nearly_keeps_its_volume(dims, ratio):
    spacing, shape = (1.0, 1.25, 1.5), (56, 46, 38 if dims == 3 else 2)
    offsets = (np.indices(shape).T - (np.array(shape) - 1) / 2) * spacing
    radius = torch.from_numpy(np.linalg.norm(offsets[..., :dims], axis=-1).T).float()
    ball, wall = (
        (10.5 - radius).clamp(0, 1),
        (17.5 - radius).clamp(0, 1) - (10.5 - radius).clamp(0, 1),
    )
    field = swelling(ball[None], [ratio], spacing[:dims])
    new_ball, new_wall, came_from = warp(torch.stack([ball, wall, radius])[None], field[None])[0]
    assert float(new_ball.sum() / ball.sum()) == pytest.approx(ratio, rel=0.02)
    assert float(new_wall.sum() / wall.sum()) == pytest.approx(1, abs=0.15)
    edge = (radius - 10 * ratio ** (1 / dims)).abs() < 0.2
    assert float(came_from[edge].mean()) == pytest.approx(10, abs=0.4)
    assert jacobian_determinant(field.movedim(0, -1).numpy(), np.eye(4)).min() > 0


@pytest.fixture(scope="module")
def hearts(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("hearts"), []
    for n in range(6):
        image, label = blob(n, (40, 40, 2), radius=4 + n / 2)
        affine = oblique((1.5, 1.5, 6.0), n)
        row = {"subject": n, "image": save(folder / f"{n}.nii", image, affine)}
        row |= {"label": save(folder / f"{n}_gt.nii", label, affine), "classes": "myo=1 lv=2"}
        rows.append(row | {"split": "test" if n in (1, 4) else "train"})
    manifest = write_rows(folder / "manifest.csv", rows)
    overrides = {"model.graph": {"image": ["lv_ml"]}, "model.widths": [4, 4], "data.patch_size": 32}
    overrides |= {"training.steps": 1, "training.batch_size": 4, "data.normalisation": "percentile"}
    return manifest, medisent.train("counterfactual", manifest, folder / "run", None, overrides)


def test_the_cavity_has_the_set_volume_and_keeps_its_texture(hearts):
    row, model = read_rows(hearts[0])[4], medisent.load(hearts[1])
    scan, label = (medisent.read_volume(row[key]) for key in ("image", "label"))
    made = model.counterfactual(scan, {"lv_ml": 3}, {"lv_ml": 4.5}, label=row["label"])
    cavity, level = label.array == 2, (scan.array[label.array == 1].mean() + 400) / 2
    assert (made.image.array > level).sum() == pytest.approx(1.5 * cavity.sum(), rel=0.06)
    assert (made.label.array == 2).sum() == pytest.approx(1.5 * cavity.sum(), rel=0.06)
    assert np.corrcoef(made.image.array[-4:].ravel(), scan.array[-4:].ravel())[0, 1] > 0.8
    renumbered = Volume(5 * cavity.astype(np.uint8), label.affine, classes={"lv": 5})
    again = model.counterfactual(scan, {"lv_ml": 3}, {"lv_ml": 4.5}, label=renumbered)
    np.testing.assert_array_equal(again.image.array, made.image.array)
    assert (
        "in place of deforming" in model.counterfactual(scan, {"lv_ml": 3}, {"lv_ml": 2}).flags[-1]
    )


def test_a_judge_measures_the_set_volume(hearts, run):
    summary = medisent.evaluate(*hearts, judge=run).summary.iloc[0]
    assert summary["error"] < 0.4 * summary["error_unchanged"]
    assert summary["slope"] > 0.5  # the judge knows one size of heart, and errs towards it
    assert summary["reversibility"] < 0.6 * summary["change"]
