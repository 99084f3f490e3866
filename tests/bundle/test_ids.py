"""Every id of every config either works or is refused by name."""

import json
import shutil

import monai.bundle
import numpy as np
import pytest
import torch
from ignite.engine import Events

import medisent
from medisent import MedisentError
from medisent.catalogue.bundles import PART_IDS, SECTIONS, bundle_names
from medisent.components import lookup
from medisent.resources import BUNDLES
from tests.bundle.test_bundles import TYPED, _restore_logging, bundle_run  # noqa: F401
from tests.helpers import provenance, read_rows

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:")

UNET = BUNDLES / "unet/configs/train.json"
ONLY_LV = {"_target_": "LabelFilterd", "keys": "pred", "applied_labels": [2]}


class ReadError(Exception):
    """Raised by an id's stand-in, to show that the id was resolved."""


def tripwire():
    raise ReadError


def ids_of(config, prefix=""):
    for key, value in config.items():
        if key not in (*SECTIONS, "imports", "bundle") or prefix:
            yield prefix + key
        if key in ("train", "validate", "dataset") and isinstance(value, dict):
            yield from (id_ for id_ in ids_of(value, f"{prefix}{key}::") if "_target_" not in id_)


def causes(error):
    while error:
        yield error
        error = error.__cause__


@pytest.mark.parametrize("name", ["unet", "registration", "vae"])
@pytest.mark.parametrize("file", ["train", "inference", "evaluate"])
def test_each_id_in_turn_is_read_or_refused_by_name(name, file):
    """These three have each kind of wiring. With no data, a run stops once all is resolved."""
    path, trip = BUNDLES / f"{name}/configs/{file}.json", {"_target_": f"{__name__}.tripwire"}
    tried = [
        id_ for id_ in ids_of(json.loads(path.read_text())) if id_ not in ("train", "validate")
    ]
    assert len(tried) > 15
    if file == "train":  # a run stores these, and other tests train with them
        tried = [id_ for id_ in tried if id_ not in (*PART_IDS, "network_def")]
    for id_ in [*tried, "lr"]:
        with pytest.raises((RuntimeError, MedisentError, ReadError)) as stop:
            monai.bundle.run(config_file=str(path), **{id_: trip})
        was_read = any(isinstance(error, ReadError) for error in causes(stop.value))
        said = " ".join(str(e) for e in causes(stop.value) if isinstance(e, MedisentError))
        assert was_read or id_.split("::")[-1] in said or "--trust" in said, (id_, said)


def test_the_three_bundles_above_stand_for_all():
    def wiring(name):
        config = json.loads((BUNDLES / name / "configs/inference.json").read_text())
        return repr([config[id_] for id_ in ("preprocessing", "postprocessing", "dataset")])

    assert set(map(wiring, bundle_names())) == set(map(wiring, ["unet", "registration", "vae"]))


def digest(blobs, folder, **ids):
    bundle_run(UNET, manifest=str(blobs), output_dir=str(folder), **TYPED | ids)
    return provenance(folder)["weights_sha256"]


def test_a_loss_and_transforms_change_what_is_learnt_by_either_name(blobs, tmp_path):
    loss, noise = {"_target_": "FocalLoss"}, {"_target_": "RandGaussianNoised", "keys": "image"}
    compose = {"_target_": "Compose", "transforms": [noise | {"prob": 1}]}
    groups = [
        [{}, {"train::inferer": {"_target_": "SimpleInferer"}}],
        [{"loss": loss}, {"train::loss": loss}, {"training::loss": loss}],
        [{"train::preprocessing": compose}, {"data::transforms": compose["transforms"]}],
    ]
    found = [
        {digest(blobs, tmp_path / f"{a}{b}", **ids)[0] for b, ids in enumerate(group)}
        for a, group in enumerate(groups)
    ]
    assert (list(map(len, found)), len(set.union(*found))) == ([1, 1, 1], 3)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ({"lr": 0.1}, "lr would have no.*optimizer::lr"),
        ({"lr": 1, "initialize": []}, "lr would have no effect"),
        ({"optimizer": 1, "lr_scheduler": "$None"}, "optimizer is not a torch optimizer"),
        ({"optimizer::lrr": 1}, "no argument 'lrr'. Did you mean 'lr'"),
        ({"train::inferer": {"_target_": "SlidingWindowInferer", "roi_size": 8}}, "train::inferer"),
        ({"train::trainer::amp": True}, "amp cannot be changed.*training::precision"),
        ({"train::dataset::transform": {"_target_": "Identity"}}, "train::dataset::transform"),
        ({"network_def::model": {}}, "network_def::model is {}.*no such argument"),
        ({"network_def": "$torch.nn.Identity()"}, "network_def cannot be stored"),
        ({"train::dataset::data": [{"image": "a.nii"}]}, "Both --manifest and"),
    ],
)
def test_training_refuses(blobs, tmp_path, ids, words):
    with pytest.raises(MedisentError, match=words):
        digest(blobs, tmp_path / "run", **ids)
    assert not (tmp_path / "run").exists()


def test_an_edit_of_the_file_itself_counts_too(blobs, tmp_path):
    config = json.loads(UNET.read_text()) | {"scheduler": {"_target_": "StepLR"}}
    (tmp_path / "train.json").write_text(json.dumps(config))
    with pytest.raises(MedisentError, match=r"scheduler would have no effect.*lr_scheduler"):
        bundle_run(tmp_path / "train.json", manifest=str(blobs), output_dir=str(tmp_path / "run"))


def test_parsing_a_config_writes_and_deletes_nothing(blobs, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    for output in (folder, tmp_path / "new"):
        given = {"manifest": str(blobs), "output_dir": str(output), "overwrite": True}
        workflow = monai.bundle.ConfigWorkflow(str(UNET), workflow_type="train", **given, **TYPED)
        workflow.initialize()
        assert workflow.check_properties() == []
        assert workflow.trainer.network is workflow.parser.get_parsed_content("network")
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert not (tmp_path / "new").exists()


class Listener:
    def __init__(self):
        self.scores = []

    def __deepcopy__(self, memo):
        return self

    def attach(self, engine):
        engine.add_event_handler(Events.COMPLETED, lambda: self.scores.append(engine.state.metrics))


def test_a_datalist_trains_in_place_and_keeps_the_earlier_model(blobs, run, tmp_path):
    root, listener = shutil.copytree(run, tmp_path / "bundle"), Listener()
    entries = [{key: row[key] for key in ("image", "label")} for row in read_rows(blobs)]
    ids = {"train#dataset#data": entries[:3], "validate#dataset#data": entries[3:5]}
    ids |= {"train#trainer#max_epochs": 1, "training#steps": 6, "validate#handlers": [listener]}
    for _ in range(2):
        bundle_run(root / "configs/train.json", bundle_root=str(root), **ids)
    found = provenance(root)
    assert found["subjects"] == {"training": 3, "labelled": 3, "validation": 2}
    scores = found["validation"] | {"val_mean_dice": found["validation"]["dice"]}
    assert (found["steps"], listener.scores[-1]) == (6, scores)
    assert (
        found["started_from"]["weights_sha256"]
        == provenance(root / "versions/1")["weights_sha256"][0]
    )
    assert medisent.load(root).classes == {"myo": 1, "lv": 2}
    assert medisent.load(root).weights_sha256 == found["weights_sha256"][0]
    assert medisent.load(root / "versions/0").fingerprint == medisent.load(run).fingerprint


@pytest.fixture
def infer(run, blobs, tmp_path):
    def call(**ids):
        given = {"bundle_root": str(run), "output_dir": str(tmp_path / "out"), "overwrite": True}
        items = {"dataset::data": [{"image": str(blobs.with_name("s5.nii.gz"))}]}
        bundle_run(run / "configs/inference.json", **given, **items, **ids)
        return medisent.read_volume(tmp_path / "out/s5.nii.gz").array

    return call


def steps(run, id_):
    return json.loads((run / "configs/inference.json").read_text())[id_]["transforms"]


@pytest.mark.parametrize(
    "inferer",
    [
        {"_target_": "SliceInferer", "roi_size": [28, 32], "spatial_dim": 2},
        {"_target_": "SlidingWindowInferer", "roi_size": [28, 32]},
        {"_target_": "SimpleInferer"},
    ],
)
def test_monais_inferers_give_the_mask_of_ours(infer, inferer):
    plain = infer(**{"model::flips": False})  # a window is the whole slice, as it is oriented
    np.testing.assert_array_equal(infer(inferer=inferer), plain)


def test_transforms_before_and_after_the_network_count(infer, run):
    plain, post = infer(), steps(run, "postprocessing")
    found = infer(**{"postprocessing::transforms": [*post, ONLY_LV]})
    np.testing.assert_array_equal(found, plain * (plain == 2))
    argmax = {"_target_": "AsDiscreted", "keys": "pred", "argmax": True}
    for transforms in ([argmax], [argmax, *post]):
        assert (infer(**{"postprocessing::transforms": transforms}) == plain).mean() > 0.99
    blank = {"_target_": "ScaleIntensityd", "keys": "image", "minv": 0, "maxv": 0}
    found = infer(**{"preprocessing::transforms": [*steps(run, "preprocessing"), blank]})
    assert (found != plain).mean() > 0.1


def test_inference_refuses(infer, run):
    shift = {"_target_": "ShiftIntensityd", "keys": "pred", "offset": 7}
    for ids, words in [
        ({"inferer": {"_target_": "SliceInferer", "roi_size": [8, 8]}}, "spatial_dim: 2"),
        ({"inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8] * 3}}, "inferer fails"),
        ({"postprocessing::transforms": [*steps(run, "postprocessing"), shift]}, "keep to the val"),
        ({"preprocessing": {"_target_": "Identity"}}, "preprocessing must keep"),
        ({"network_def": {"_target_": "SegResNet"}}, "do not fit"),
        ({"evaluator::amp": True}, "evaluator::amp would have no effect"),
        ({"loss": {"_target_": "DiceLoss"}}, "loss would have no effect"),
    ]:
        with pytest.raises(MedisentError, match=words):
            infer(**ids)


def edited(run, folder, **ids):
    path = shutil.copytree(run, folder) / "configs/inference.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | ids))
    return folder


def test_load_export_and_resuming_keep_a_runs_edited_transforms(run, model, blobs, tmp_path):
    transforms = [*steps(run, "postprocessing"), ONLY_LV | {"applied_labels": "@kept"}]
    postprocessing = {"_target_": "Compose", "transforms": transforms}
    folder = edited(run, tmp_path / "run", postprocessing=postprocessing, kept=[2])
    scan = blobs.with_name("s5.nii.gz")
    plain = model.segment(scan).array
    np.testing.assert_array_equal(medisent.load(folder).segment(scan).array, plain * (plain == 2))
    assert medisent.load(folder).fingerprint != model.fingerprint
    medisent.train("sdnet", blobs, folder, resume=True)
    shutil.unpack_archive(medisent.export(folder, tmp_path, "bundle")["bundle"], tmp_path / "zip")
    assert np.unique(medisent.load(tmp_path / "zip/run").segment(scan).array).tolist() == [0, 2]


def test_load_runs_an_expression_only_with_trust(run, blobs, tmp_path):
    leaving_a_mark = f"$open({str(mark := tmp_path / 'mark')!r}, 'w').close() or (lambda x: x)"
    step = {"_target_": "Lambdad", "keys": "pred", "func": leaving_a_mark}
    transforms = [*steps(run, "postprocessing"), step]
    folder = edited(
        run, tmp_path / "run", postprocessing={"_target_": "Compose", "transforms": transforms}
    )
    with pytest.raises(MedisentError, match="--trust"):
        medisent.load(folder)
    assert not mark.exists()
    medisent.load(folder, trust=True).segment(blobs.with_name("s5.nii.gz"))
    assert mark.exists()


@pytest.mark.parametrize("name", ["cardiac_cine", "sdnet", "unet"])
def test_the_model_zoos_checks_of_ids_and_of_torchscript(name, tmp_path):
    configs = BUNDLES / name / "configs"
    config = json.loads((configs / "train.json").read_text())
    for id_ in ("dataset#data", "handlers"):
        assert lookup(config, f"train#{id_}") == lookup(config, f"validate#{id_}") == []
    workflow = monai.bundle.ConfigWorkflow(str(configs / "inference.json"), workflow_type="infer")
    workflow.initialize()
    network, weights = workflow.network_def, BUNDLES / name / "models/model.pt"
    if weights.exists():
        network.load_state_dict(torch.load(weights))
    else:
        torch.save(network.state_dict(), weights := tmp_path / "model.pt")
    monai.bundle.ckpt_export(
        "network_def",
        str(tmp_path / "verify_model.ts"),
        str(weights),
        str(configs / "metadata.json"),
        str(configs / "inference.json"),
    )
    image = torch.rand(2, 1, 50, 70)
    found = torch.jit.load(tmp_path / "verify_model.ts")(image)
    assert torch.isclose(found, network(image), atol=1e-3).float().mean() > 0.99
