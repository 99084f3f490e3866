import json
import warnings

import pytest
import torch
from ignite.engine import Events
from monai.fl.client import MonaiAlgo
from monai.fl.utils.exchange_object import ExchangeObject
from torch.testing import assert_close

import medisent
from medisent.catalogue.bundles import bundle_names, find_bundle
from medisent.data.manifests.manifest import read_manifest
from medisent.federation.job import describe_job
from medisent.federation.site import Site
from tests.apps.test_methods import build
from tests.bodies import as_ct, lesion, write_bodies
from tests.bundle.test_bundles import TYPED
from tests.helpers import TINY, provenance, read_rows, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:executing the bundle config")
SMALL = {key: value for key, value in TINY.items() if key != "training.steps"} | {
    "data.validation": 0,
    "federation.rounds": 2,
    "federation.steps": 3,
}


def options(overrides):
    return [word for key, value in overrides.items() for word in ("--set", f"{key}={value}")]


def weights(run):
    return medisent.load(run, "cpu").network.state_dict()


def test_the_simulator_leaves_each_site_the_common_anatomy_and_its_own_style(cli, blobs, tmp_path):
    given = options(SMALL | {"federation.share": "anatomy"})
    code, text = cli("federate", "sdnet", blobs, "-o", tmp_path, *given, "--device", "cpu")
    assert code == 0, text
    runs = [tmp_path / "sites" / name / "run" for name in "ab"]
    a, b = map(weights, runs)
    differing = {name.split(".")[0] for name in a if not a[name].equal(b[name])}
    assert differing == {"style_encoder", "decoder"}
    assert [provenance(run)["domains"] for run in runs] == [["a"], ["b"]]
    assert [provenance(run)["steps"] for run in runs] == [6, 6]
    on_server = [
        path for place in ("job", "flare/server") for path in (tmp_path / place).rglob("*")
    ]
    content = b"".join(path.read_bytes() for path in on_server if path.is_file())
    assert b"anatomy_encoder.head" in content
    assert not [
        word for word in (b"style_encoder", b".nii", bytes(blobs.parent)) if word in content
    ]


def test_sites_start_each_round_from_the_average_and_end_on_it(blobs, tmp_path):
    job = describe_job("sdnet", "ab", read_manifest(blobs), None, SMALL, "cpu")
    sites = []
    for name in "ab":
        (home := tmp_path / name).mkdir()
        write_rows(home / "manifest.csv", [r for r in read_rows(blobs) if r["domain"] == name])
        sites.append(Site(job, home))
    common, starts = {}, []
    for site in sites:
        site.trainer.add_event_handler(
            Events.STARTED,
            lambda engine: starts.append(engine.network.anatomy_encoder.head.weight.clone()),
        )
    for _ in range(2):
        a, b = (site.train(common) for site in sites)
        assert_close(starts[-1], common.get("anatomy_encoder.head.weight", starts[-2]))
        assert not a["anatomy_encoder.head.weight"].equal(b["anatomy_encoder.head.weight"])
        common = {name: (a[name] + b[name]) / 2 for name in a}
    assert "not yet the common weights" in (tmp_path / "a/run/docs/README.md").read_text()
    for site, name in zip(sites, "ab", strict=True):
        site.finish(common)
        assert_close(weights(tmp_path / name / "run"), common, check_dtype=False)
    assert "not yet" not in (tmp_path / "a/run/docs/README.md").read_text()


def test_monai_algo_trains_and_evaluates_a_bundle_as_it_is(blobs, run, tmp_path):
    given = {"manifest": str(blobs), "output_dir": str(tmp_path), **TYPED, "training::steps": 999}
    algo = MonaiAlgo(str(find_bundle("sdnet").folder), train_kwargs=given, eval_kwargs=dict(given))
    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # of the keys that both configs have
        algo.initialize()
    algo.trainer.state.epoch_length = 2
    algo.train(trained := ExchangeObject(weights=weights(run)))
    changes = algo.get_weights().weights
    assert (
        0 < max(change.abs().max() for name, change in changes.items() if "weight" in name) < 0.05
    )
    scores = provenance(run)["validation"]
    assert algo.evaluate(trained).metrics == pytest.approx(
        scores | {"val_mean_dice": scores["dice"]}
    )


@pytest.mark.parametrize("name", bundle_names())
def test_the_style_networks_exist_and_the_output_does_not_depend_on_them(name):
    method = build(name)[1].eval()
    image = torch.rand(1, 1 + (name in ("registration", "dafnet")), 16, 16)
    before, state = method.network(image), method.network.state_dict()
    for part in method.STYLE:
        tensors = [tensor for key, tensor in state.items() if f"{key}.".startswith(f"{part}.")]
        assert [tensor.fill_(7) for tensor in tensors]
    assert method.network(image).equal(before)


def test_a_job_for_real_sites_needs_no_scans(cli, tmp_path):
    agreed = {"data.classes": "a,b", "data.spacing_mm": 1}
    command = "federate", "sdnet", "--sites", "St Olav,Bern", "-o", tmp_path, *options(SMALL)
    code, text = cli(*command)
    assert (code, "agree on data.classes" in text, list(tmp_path.iterdir())) == (2, True, [])
    assert cli(*command, *options(agreed))[0] == 0
    meta = json.loads((tmp_path / "job/meta.json").read_text())
    assert meta["mandatory_clients"] == ["St_Olav", "Bern"]
    assert "exists already" in cli(*command, *options(agreed))[1]


@pytest.mark.parametrize(
    ("bundle", "changes", "words"),
    [
        ("unet", {"federation.share": "anatomy"}, "no style networks"),
        ("unet", {"federation.round": 1}, "Did you mean 'rounds'"),
        ("unet", {"training.minutes": 1}, "The budget is"),
        ("unet", {"data.labelled": "s0,s1"}, "no list in data.labelled"),
        ("dgnet", {}, "two domains"),
    ],
)
def test_bad_jobs_are_refused_before_anything_is_written(
    cli, blobs, tmp_path, bundle, changes, words
):
    code, text = cli("federate", bundle, blobs, "-o", tmp_path, *options(SMALL | changes))
    assert (code, words in text, list(tmp_path.iterdir())) == (2, True, []), text


def test_with_no_manifest_to_plan_from_a_ct_site_needs_an_agreed_window(tmp_path):
    agreed = {"data.classes": "class_1", "data.spacing_mm": 3, "data.patch_size": 24}
    write_bodies(tmp_path, lesion, as_ct, count=2)
    job = describe_job("unet", "ab", [], None, agreed | {"data.window": "0,100"}, "cpu")
    assert Site(job, tmp_path).session.settings.data.normalisation == "window"
    job = describe_job("unet", "ab", [], None, agreed | {"federation.name": "other"}, "cpu")
    with pytest.raises(medisent.MedisentError, match="must agree on a window"):
        Site(job, tmp_path)
