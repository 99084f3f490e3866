"""A config's entries are what trains and infers, for MONAI and for `medisent.load` alike."""

import json

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.metrics import compute_hausdorff_distance
from torch.optim.optimizer import register_optimizer_step_pre_hook

import medisent
from medisent import Volume
from medisent.engine.validator import Validator
from medisent.resources import BUNDLES
from tests.bundle.released import RUNS
from tests.bundle.test_bundles import TYPED, _restore_logging, bundle_run  # noqa: F401
from tests.bundle.test_ids import digest, edited
from tests.helpers import TINY, blob, oblique, provenance, read_rows

SGD = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.4}
HALVING = {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5}


def config_of(run, name):
    return json.loads((run / f"configs/{name}.json").read_text())


@pytest.fixture
def rates():
    """The kind of optimizer, and its rate, at each step."""
    seen = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: seen.append((type(optimizer), optimizer.param_groups[0]["lr"]))
    ):
        yield seen


@pytest.mark.parametrize("bundle", ["unet", "sdnet"])
def test_a_runs_network_def_alone_takes_its_weights_and_inference_is_short(bundle, blobs, tmp_path):
    run = medisent.train(bundle, blobs, tmp_path, overrides=TINY)
    for name in ("train", "inference"):
        parser = ConfigParser({"network_def": config_of(run, name)["network_def"]})
        network = parser.get_parsed_content("network_def")
        network.load_state_dict(torch.load(run / "models/model.pt"), strict=True)
    text = (run / "configs/inference.json").read_text()
    assert (len(text.splitlines()) < 130, "augmentation" in text) == (True, False)


def test_an_optimizer_and_a_scheduler_are_used_and_resumed(blobs, tmp_path, rates):
    scheduler = HALVING | {"optimizer": "@optimizer"}
    digest(blobs, tmp_path, optimizer=SGD, lr_scheduler=scheduler, **{"training::steps": 2})
    medisent.train("unet", blobs, tmp_path, None, {"training.steps": 3}, resume=True)
    digest(blobs, tmp_path, resume=True)
    assert rates == [(torch.optim.SGD, rate) for rate in (0.4, 0.2, 0.1, 0.05)]


def test_settings_give_the_run_that_the_ids_give(blobs, tmp_path):
    ids = {"optimizer": SGD, "lr_scheduler": HALVING | {"optimizer": "@optimizer"}}
    settings = {"training.optimizer": "torch.optim.SGD", "training.learning_rate": 0.4}
    settings |= {"training.schedule": HALVING}
    run = medisent.train("unet", blobs, tmp_path / "a", None, TINY | settings)
    assert provenance(run)["weights_sha256"] == digest(blobs, tmp_path / "b", **ids)


@pytest.mark.filterwarnings("ignore:the prediction of class", "ignore::FutureWarning")
def test_a_distance_as_key_metric_keeps_the_weights_where_it_is_least(blobs, tmp_path, monkeypatch):
    expected, iteration = [], Validator._iteration

    def watched(self, engine, case):
        (masks,) = found = iteration(self, engine, case)
        pair = masks["pred"][None], masks["label"][None]
        distances = compute_hausdorff_distance(*pair)
        is_found = distances.isfinite().all()
        expected.append(float(distances.mean()) if is_found else np.linalg.norm([32, 28, 4]))
        return found

    monkeypatch.setattr(Validator, "_iteration", watched)
    pair = "$monai.handlers.from_engine(['pred', 'label'])"
    metric = {"val_hd": {"_target_": "HausdorffDistance", "output_transform": pair}}
    ids = {"training::steps": 60, "training::validations": 15, "validate::key_metric": metric}
    digest(blobs, tmp_path, **ids)
    rows = [row for row in read_rows(tmp_path / "history.csv") if row["val_hd"]]
    assert [float(row["val_hd"]) for row in rows] == pytest.approx(expected, abs=1e-3)
    assert np.ptp(expected) > 0
    assert provenance(tmp_path)["validation"]["hd"] == pytest.approx(min(expected))


@pytest.mark.parametrize(
    ("metric", "lower_is_better"),
    [
        ({"_target_": "MeanDice"}, False),
        ({"_target_": "ConfusionMatrix", "metric_name": "miss rate"}, True),
        ({"_target_": "IgniteMetricHandler", "loss_fn": {"_target_": "DiceLoss"}}, True),
    ],
)
def test_a_key_metrics_direction_is_found_whatever_its_name(
    blobs, tmp_path, metric, lower_is_better
):
    metric = metric | {"output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
    ids = {"training::steps": 30, "training::validations": 3, "optimizer::lr": 0.02}
    digest(blobs, tmp_path, **ids, **{"validate::key_metric": {"val_dice": metric}})
    values = [
        float(row["val_key_dice"]) for row in read_rows(tmp_path / "history.csv") if row["val_dice"]
    ]
    best, worst = (min(values), max(values))[:: 1 if lower_is_better else -1]
    assert provenance(tmp_path)["validation"]["key_dice"] == best != worst


@pytest.mark.parametrize(
    ("recipe", "ids", "id_", "wanted"),
    [
        ({"training": {"optimizer": "adamw", "weight_decay": 0.3}}, {"optimizer::lr": 0.01},
            "optimizer", {"_target_": "torch.optim.AdamW", "lr": 0.01, "weight_decay": 0.3}),
        ({"training": {"optimizer": "adamw"}}, {"training::optimizer": "muon"},
            "optimizer", {"_target_": "medisent.optimizers.Muon"}),
        ({"training": {"loss": "DiceFocalLoss"}}, {"loss::gamma": 1},
            "loss", {"_target_": "monai.losses.DiceFocalLoss", "gamma": 1}),
        ({"model": {"norm": "instance"}}, {"network_def::norm": "batch"},
            "network_def", {"norm": "batch"}),
        ({"training": {"seed": 1}}, {"initialize": ["$bundle.initialize()",
            "$monai.utils.set_determinism(seed=7, use_deterministic_algorithms=False)"]},
            "training", {"seed": 7}),
    ],
)  # fmt: skip
def test_an_override_is_laid_over_the_recipe(blobs, tmp_path, recipe, ids, id_, wanted):
    (path := tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    digest(blobs, tmp_path / "run", recipe=str(path), **ids)
    assert wanted.items() <= config_of(tmp_path / "run", "train")[id_].items()


@pytest.mark.parametrize(("epoch_level", "last"), [(False, 0.05), (True, 0.4)])
def test_a_handlers_scheduler_is_used_and_resumed(blobs, tmp_path, rates, epoch_level, last):
    handler = {"_target_": "LrScheduleHandler", "epoch_level": epoch_level}
    handler["lr_scheduler"] = HALVING | {"optimizer": "@optimizer"}
    digest(blobs, tmp_path, optimizer=SGD, **{"train::handlers": [handler], "training::steps": 2})
    medisent.train("unet", blobs, tmp_path, None, {"training.steps": 4}, resume=True)
    assert (len(rates), rates[0][1], rates[-1][1]) == (4, 0.4, last)


def test_an_edit_of_a_runs_own_config_counts_on_resuming(blobs, tmp_path):
    run = medisent.train("unet", blobs, tmp_path, None, TINY)
    config = config_of(run, "train")
    config["training"]["steps"] = 6
    (run / "configs/train.json").write_text(json.dumps(config))
    assert provenance(medisent.train("unet", blobs, run, resume=True))["steps"] == 6
    config["optimizer"]["lr"] = 0.1
    (run / "configs/train.json").write_text(json.dumps(config))
    with pytest.raises(medisent.MedisentError, match="a different optimizer"):
        medisent.train("unet", blobs, run, resume=True)


def test_a_spatial_augmentation_needs_the_label_and_may_be_lazy(blobs, tmp_path):
    flip = {"_target_": "RandFlipd", "keys": ["image", "label"], "prob": 1, "spatial_axis": 0}
    lists = [flip], [flip | {"lazy": True}], []
    eager, lazy, none = (
        digest(blobs, tmp_path / str(n), **{"train::augmentation": entries})
        for n, entries in enumerate(lists)
    )
    assert eager == lazy != none
    with pytest.raises(medisent.MedisentError, match="not the label"):
        digest(blobs, tmp_path / "run", **{"train::augmentation": [flip | {"keys": "image"}]})


def test_load_refuses_edits_that_would_misplace_the_mask_or_be_passed_over(run, tmp_path):
    config = config_of(run, "inference")
    config["preprocessing"]["transforms"].append({"_target_": "Flipd", "keys": "image"})
    config["evaluator"]["postprocessing"] = {"_target_": "Identity"}
    config["postprocesing"] = config["postprocessing"]
    for id_, words in [
        ("preprocessing", "would not lie on it"),
        ("evaluator", "top-level id postprocessing"),
        ("postprocesing", "Did you mean 'postprocessing'"),
    ]:
        with pytest.raises(medisent.MedisentError, match=words):
            medisent.load(edited(run, tmp_path / id_, **{id_: config[id_]}))


@pytest.mark.parametrize("bundle", ["munit", "pseudo_healthy", "dafnet", "registration", "vae"])
def test_other_bundles_take_a_transform_and_an_optimizer(bundle, tmp_path):
    manifest, settings = RUNS[bundle][0](tmp_path), RUNS[bundle][1] | {"training.steps": 2}
    given = {key.replace(".", "::"): value for key, value in settings.items()}
    path, found = BUNDLES / bundle / "configs/train.json", set()
    usual = json.loads(path.read_text())["train"]["augmentation"]
    blurred = {"train::augmentation": [*usual, {"_target_": "torchio.RandomBlur"}]}
    for number, ids in enumerate([{}, blurred, {"optimizer": SGD | {"lr": 0.001}}]):
        run = tmp_path / str(number)
        bundle_run(path, manifest=str(manifest), output_dir=str(run), **given, **ids)
        found.update(provenance(run)["weights_sha256"])
    assert len(found) == 3


def test_preprocessing_in_any_compose_is_applied_at_inference_too(blobs, tmp_path):
    step = {"_target_": "NormalizeIntensityd", "keys": "image"}
    compose = {"_target_": "Compose", "map_items": False, "transforms": [step]}
    digest(blobs, tmp_path, **{"train::preprocessing": compose})
    scan = medisent.read_volume(blobs.with_name("s5.nii.gz"))
    image = medisent.load(tmp_path).prepare([scan])["image"]
    assert (float(image.mean()), float(image.std())) == pytest.approx((0, 1), abs=0.01)


def test_monai_and_load_agree_once_an_argument_of_the_postprocessing_is_deleted(run, tmp_path):
    two_discs = np.concatenate([blob(1)[0], blob(2)[0]])
    scan = Volume(two_discs, oblique((1.5, 1.5, 6.0))).save(tmp_path / "a.nii")
    config, masks = config_of(run, "inference"), []
    config["model"] |= {"largest_component": True, "each_class": False, "organs": []}
    for name in ("kept", "deleted"):
        folder = edited(
            run, tmp_path / name, **{id_: config[id_] for id_ in ("model", "postprocessing")}
        )
        given = {"bundle_root": str(folder), "output_dir": str(folder / "out"), "report": False}
        bundle_run(
            folder / "configs/inference.json", **given, **{"dataset::data": [{"image": str(scan)}]}
        )
        masks.append(medisent.load(folder).segment(scan).array)
        np.testing.assert_array_equal(
            medisent.read_volume(folder / "out/a.nii.gz").array, masks[-1]
        )
        config["postprocessing"]["transforms"][0].pop("largest_component", None)
    assert np.count_nonzero(masks[1]) == pytest.approx(2 * np.count_nonzero(masks[0]), rel=0.1)


def test_an_ensemble_of_a_cardiac_and_another_model_is_the_same_in_any_order(run, blobs, tmp_path):
    other = medisent.train("unet", blobs, tmp_path, None, TINY | {"model.cardiac": False})
    assert medisent.load(run).options.cardiac
    scan = blobs.with_name("s5.nii.gz")
    first, second = (medisent.load(runs).segment(scan) for runs in ([run, other], [other, run]))
    np.testing.assert_array_equal(first.array, second.array)
    assert (first.flags, first.checks) == (second.flags, second.checks)
