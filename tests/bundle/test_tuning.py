import json
import shutil

import numpy as np
import pytest

import medisent
from medisent import MedisentError, Volume
from medisent.metrics.segmentation import dice
from tests.helpers import TINY, TRAINED, blob, oblique, provenance, read_rows, write_rows

SCAN = Volume(blob(40)[0], oblique((1.5, 1.5, 6.0), 40))
#: One step that changes next to nothing.
STILL = {"training": {"steps": 1, "learning_rate": 1e-9, "muon_rate": 1e-9, "batch_size": 4}}


def relabelled(blobs, folder, classes):
    return write_rows(folder / "m.csv", [row | {"classes": classes} for row in read_rows(blobs)])


def agreement(a, b, name):
    return dice(a.array == a.classes[name], b.array == b.classes[name])


@pytest.mark.parametrize(
    ("classes", "names"),
    [("myo=1 lv=2", ["myo", "lv"]), ("lv=2 myo=1", ["lv", "myo"]), ("lv=2 background=1", ["lv"])],
)
def test_each_class_keeps_what_it_learnt(run, blobs, tmp_path, classes, names):
    manifest, order = relabelled(blobs, tmp_path, classes), {"data.classes": names}
    tuned = medisent.train(run, manifest, tmp_path / "run", overrides=STILL | order)
    before, after = (medisent.load(folder) for folder in (run, tuned))
    masks = before.segment(SCAN), after.segment(SCAN)
    assert list(masks[1].classes) == names
    # A dropped class loses its output, so its neighbours share its voxels until they are retrained.
    assert min(agreement(*masks, name) for name in names) > (0.93 if names[1:] else 0.6)
    image = before.prepare([SCAN])["image"][None, ..., 0]
    old, new = (model.network.decompose(image) for model in (before, after))
    assert (old.anatomy[:, -12:] == new.anatomy[:, -12:]).all(1).float().mean() > 0.8
    assert (old.reconstruction - new.reconstruction).abs().mean() < (0.005 if names[1:] else 0.05)


def test_a_new_class_is_learnt(run, blobs, tmp_path):
    manifest, short = relabelled(blobs, tmp_path, "lv=2 wall=1"), TRAINED | {"training.steps": 60}
    scores = provenance(medisent.train(run, manifest, tmp_path / "run", None, short))["validation"]
    assert min(scores["dice_lv"], scores["dice_wall"]) > 0.8


@pytest.mark.parametrize(
    ("bundle", "options"),
    [("unet", {}), ("dgnet", {}), ("vmfnet", {}), ("sdnet", {"model.decoder": "spade"})],
)
def test_other_runs_take_other_classes(blobs, tmp_path, bundle, options):
    first = medisent.train(bundle, blobs, tmp_path / "first", overrides=TINY | options)
    for classes in ("lv=2 background=1", "a=1 lv=2 b=3"):
        manifest, folder = relabelled(blobs, tmp_path, classes), tmp_path / classes[0]
        with pytest.warns(match="class 'b'") if "b=" in classes else np.errstate():
            medisent.train(first, manifest, folder, overrides=STILL)
        theirs, ours = (medisent.load(source).network.state_dict() for source in (first, folder))
        name = next(name for name in ours if name.endswith("0.0.0.weight"))
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


def test_it_says_where_it_started_holds_no_path_and_resumes_without_it(run, blobs, tmp_path):
    donor, out = shutil.copytree(run, tmp_path / "donor #1"), tmp_path / "tuned"
    (donor / "LICENSE").write_text("the donor's terms")
    medisent.train(donor, blobs, out, overrides=STILL)
    shutil.rmtree(donor)
    medisent.train("sdnet", blobs, out, overrides={"training.steps": 2}, resume=True)
    started = {"name": "donor #1", "weights_sha256": provenance(run)["weights_sha256"][0]}
    assert (provenance(out)["started_from"], provenance(out)["steps"]) == (started, 2)
    assert (out / "LICENSE").read_text() == "the donor's terms"
    config = json.loads((out / "configs/train.json").read_text())
    assert (config["training"]["start_from"], config["network_def"]["encoder"]["widths"]) == (
        None,
        [8, 16],
    )


def test_a_start_that_does_not_fit_is_refused_and_nothing_is_lost(run, blobs, tmp_path):
    out = tmp_path / "out"
    for start, overrides, cause in [
        ("unet", {"training.start_from": str(run)}, "is a sdnet run"),
        (run, {"model.widths": [4, 8]}, "do not fit"),
        ("sdnet", {"training.start_from": str(tmp_path)}, "is not a run"),
        ("cardiac_cin", {}, "Did you mean 'cardiac_cine'"),
    ]:
        with pytest.raises(MedisentError, match=cause):
            medisent.train(start, blobs, out, overrides=overrides)
        assert not out.exists()
    shutil.copytree(run, out)
    with pytest.raises(MedisentError, match="another folder"):
        medisent.train(out, blobs, out, overwrite=True)
    assert medisent.load(out).fingerprint == medisent.load(run).fingerprint
