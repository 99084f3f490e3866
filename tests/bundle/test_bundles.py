import json
import logging
import runpy
import shutil
import subprocess
import sys

import monai.bundle
import numpy as np
import pytest
import torch

import medisent
from medisent import MedisentError
from medisent.bundle.render import rendered
from medisent.catalogue.bundles import TRAINED, bundle_names, find_bundle, read_recipe, recipe_names
from medisent.catalogue.settings import check_settings, nest
from medisent.errors import unwrapped
from medisent.metrics.segmentation import dice
from medisent.resources import BUNDLES
from tests.hearts import phantom_cine
from tests.helpers import TINY, provenance, read_rows, write_rows

SDNET = str(find_bundle("sdnet").folder / "configs/train.json")
TYPED = {key.replace(".", "::"): value for key, value in TINY.items()}


@pytest.fixture(autouse=True)
def _restore_logging():
    """MONAI applies a bundle's logging.conf to the whole process."""
    handlers, path = logging.root.handlers[:], sys.path[:]
    yield
    logging.root.handlers[:], sys.path[:] = handlers, path


def bundle_run(config, **options):
    """Run in this process, and raise our own error in place of MONAI's wrapping."""
    try:
        files = list(map(str, config)) if isinstance(config, list) else str(config)
        monai.bundle.run(config_file=files, **options)
    except RuntimeError as error:
        raise unwrapped(error) from None


def command(*arguments, cwd=None):
    words = [sys.executable, "-m", "monai.bundle", "run", "--config_file", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize("name", bundle_names())
def test_bundles_are_rendered_from_the_configs(name):
    bundle = find_bundle(name)
    for file, text in rendered(name).items():
        assert (bundle.folder / file).read_text() == text, "run `make bundles`"
    assert (bundle.folder / "docs/README.md").is_file()
    assert (bundle.folder / "LICENSE").is_file()


@pytest.mark.parametrize("name", [*bundle_names(), *TRAINED, "a run"])
def test_bundles_pass_monais_own_checks(name, run):
    configs = (run if name == "a run" else BUNDLES / name) / "configs"
    for file, kind in (("train", "train"), ("inference", "infer"), ("evaluate", "infer")):
        workflow = monai.bundle.ConfigWorkflow(str(configs / f"{file}.json"), workflow_type=kind)
        workflow.initialize()
        assert workflow.check_properties() == []
    files = {
        "meta_file": str(configs / "metadata.json"),
        "config_file": str(configs / "inference.json"),
    }
    monai.bundle.verify_net_in_out("network_def", device="cpu", **files)


@pytest.mark.parametrize("name", recipe_names())
def test_recipes_are_valid(name):
    homes = {"munit": "munit", "t1": "registration", "acdc_counterfactual": "counterfactual"}
    homes |= {"lgg": "pseudo_healthy", "pseudo": "pseudo_healthy", "lgg_fusion": "dafnet"}
    homes |= {"sarcoma": "dafnet", "t1_to_ct": "munit", "pet": "registration"}
    bundle = find_bundle(homes.get(name) or homes.get(name.split("_")[0], "sdnet"))
    assert check_settings(bundle, read_recipe(name)) != check_settings(bundle)


def test_the_trained_bundle_segments_and_fine_tunes_through_its_configs(tmp_path):
    folder, (scan, label) = BUNDLES / "cardiac_cine", (volume.at(1) for volume in phantom_cine())
    row = {"subject": "a", "classes": "lv=3 myo=2 rv=1"}
    row |= {"image": scan.save(tmp_path / "a.nii"), "label": label.save(tmp_path / "a_gt.nii")}
    given = {"manifest": str(write_rows(tmp_path / "m.csv", [row]))}
    config, out = folder / "configs/inference.json", tmp_path / "masks"
    bundle_run(config, **given, output_dir=str(out), bundle_root=str(folder))
    written, mask = medisent.read_volume(out / "a.nii.gz"), medisent.load(folder).segment(scan)
    assert (dice(written.array > 0, mask.array > 0) > 0.999, written.flags) == (True, mask.flags)
    assert {"a.html", "a.nii.gz", "measures.csv"} < {path.name for path in out.iterdir()}
    short = {"training::steps": 2, "training::batch_size": 2, "data::validation": 0}
    bundle_run(folder / "configs/train.json", **given, **short, output_dir=str(tmp_path / "run"))
    assert dice(medisent.load(tmp_path / "run").segment(scan).array == 3, mask.array == 3) > 0.85
    assert "CC BY-NC-SA" in (tmp_path / "run/LICENSE").read_text()


def exit_code(monkeypatch, *options):
    """Run the plain command in this process, which spares importing MONAI again."""
    monkeypatch.setattr(sys, "argv", ["monai.bundle", "run", "--config_file", *options])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
    return stop.value.code


def test_the_two_commands_of_the_readme(blobs, tmp_path, monkeypatch, capsys):
    options = [word for key, value in TYPED.items() for word in (f"--{key}", value)]
    done = command(SDNET, "--manifest", blobs, "--output_dir", "run", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = read_rows(blobs)
    write_rows(tmp_path / "m.csv", [*rows[:-1], rows[-1] | {"image": "absent.nii"}])
    options = "--bundle_root", "run", "--manifest", "m.csv", "--output_dir", "masks"
    monkeypatch.chdir(tmp_path)
    assert exit_code(monkeypatch, "run/configs/inference.json", *options) == 1
    assert "absent.nii: no such file" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "masks").glob("*.gz")) == [
        "s5.nii.gz",
        "s6.nii.gz",
    ]


@pytest.mark.parametrize(
    ("output", "words"), [("run#2", "contains '#'"), ("run", "m.csv: cannot open")]
)
def test_bad_input_under_the_plain_command_is_one_message(
    tmp_path, monkeypatch, capsys, output, words
):
    monkeypatch.chdir(tmp_path)
    assert exit_code(monkeypatch, SDNET, "--manifest", "m.csv", "--output_dir", output) == 2
    said = capsys.readouterr().err
    assert (said.count("Error: "), words in said, "Traceback" in said) == (1, True, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"training::minuts": 1}, "Did you mean 'minutes'"),
        ({"training.minutes": 1}, "Did you mean --training::minutes"),
        ({"manifets": "m.csv"}, "Did you mean 'manifest'"),
        ({"training::weights::kll": 1}, "Did you mean 'kl'"),
        ({"training::steps": 0}, "training.steps cannot be 0"),
        ({"training::steps": True}, "training.steps cannot be True"),
        ({"model::decoder": "adain"}, "'film' or 'spade'"),
        ({"model::anatomy_channels": 2}, "too few"),
        ({"data::patch_size": [8, 8, 8], "model::spatial_dims": 2}, "spatial_dims is 2"),
        ({"data::artefacts": {"ghostin": 1}}, "Did you mean 'ghosting'"),
        ({"data::labelled": "s0,s5"}, "'s5', which is no labelled training subject"),
        ({"data::classes": "rv"}, "no training row labels"),
        ({"data::channels": "t1,t2"}, "needs the modality 't1'"),
        ({"recipe": "acdd"}, "Did you mean 'acdc'"),
        ({"manifest": 2024}, "not as a path"),
        ({"manifest": None}, "--manifest is missing"),
        ({"device": "cuda:99"}, "cannot be used"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(blobs, tmp_path, options, words):
    given = {"manifest": str(blobs), "output_dir": str(tmp_path / "run"), "training::steps": 1}
    with pytest.raises(MedisentError, match=words):
        bundle_run(SDNET, **given | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"image": "absent.nii"}, "row 2.*absent.nii: no such file"),
        ({"classes": "myo=1"}, "row 2.*value 2, which has no class"),
        ({"subject": "s7"}, "in both"),
    ],
)
def test_bad_rows_are_refused_before_anything_is_written(blobs, tmp_path, change, words):
    first, *rest = read_rows(blobs)
    with pytest.raises(MedisentError, match=words):
        medisent.train(
            "unet", write_rows(tmp_path / "m.csv", [first | change, *rest]), tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_the_command_line_beats_the_recipe_even_with_the_bundles_own_value(blobs, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "data: {labelled: [s0, s1], mirror: no}\n"
        "training: {seed: 5, clip: 7, minutes: 90, learning_rate: 1e-4, weights: {kl: 2, tied: 3}}"
    )
    typed = {
        "training::seed": 0,
        "training::weights::tied": 1,
        "model::flips": "false",
        "resume": "false",
    }
    bundle_run(
        SDNET,
        manifest=[str(blobs)],
        output_dir=str(tmp_path / "run"),
        recipe=str(recipe),
        **TYPED | typed,
    )
    config = json.loads((tmp_path / "run/configs/train.json").read_text())
    wanted = {"seed": 0, "clip": 7, "minutes": None, "steps": 4}
    assert config["optimizer"]["lr"] == 1e-4
    assert wanted.items() <= config["training"].items()
    assert {"kl": 2, "tied": 1, "reconstruction": 1}.items() <= config["training"][
        "weights"
    ].items()
    assert (config["data"]["mirror"], config["model"]["flips"]) == (False, False)
    assert (provenance(tmp_path / "run")["recipe"], config["data"]["classes"]) == (
        "mine.yaml",
        ["myo", "lv"],
    )


def test_the_api_and_the_bundle_train_the_same_weights(blobs, tmp_path):
    bundle_run(SDNET, manifest=str(blobs), output_dir=str(tmp_path / "a"), **TYPED)
    bundle_run(SDNET, manifest=str(blobs), output_dir=str(tmp_path / "a"), resume=True)
    other = medisent.train("sdnet", blobs, tmp_path / "odd #1 @ $x", overrides=TINY)
    assert provenance(tmp_path / "a")["weights_sha256"] == provenance(other)["weights_sha256"]


@pytest.mark.parametrize("text", ["$print(1)", "@device", "%other.json", "a#b"])
def test_text_that_a_config_would_execute_is_refused(text):
    with pytest.raises(MedisentError, match="cannot"):
        check_settings(find_bundle("unet"), nest({"data.channels": [text]}))


@pytest.fixture
def moved(run, tmp_path):
    return shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("state"))


def test_a_moved_run_holds_no_paths_and_gives_the_apis_masks(moved, model, blobs, tmp_path):
    for file in filter(lambda path: path.is_file(), moved.rglob("*")):
        assert str(blobs.parent.parent).encode() not in file.read_bytes(), file
    options = {"bundle_root": str(moved), "output_dir": str(tmp_path / "out")}
    bundle_run(moved / "configs/inference.json", dataset_dir=str(blobs.parent), **options)
    assert len(list((tmp_path / "out").glob("*.gz"))) == 8
    mask = medisent.read_volume(tmp_path / "out/s6.nii.gz")
    np.testing.assert_array_equal(mask.array, model.segment(blobs.with_name("s6.nii.gz")).array)
    bundle_run(moved / "configs/evaluate.json", manifest=str(blobs), **options)
    dice = [float(row["dice"]) for row in read_rows(tmp_path / "out/scores.csv")]
    assert dice == medisent.evaluate(blobs, model).scores["dice"].tolist()


def test_other_programs_can_inject_scans_and_load_the_network(moved, model, blobs, tmp_path):
    items = {"dataset::data": [{"image": str(blobs.with_name("s1.nii.gz"))}]}
    bundle_run(
        moved / "configs/inference.json", bundle_root=str(moved), output_dir=str(tmp_path), **items
    )
    assert (tmp_path / "s1.nii.gz").is_file()
    network = monai.bundle.load(
        "moved", bundle_dir=tmp_path, workflow_type="inference", device="cpu"
    )
    image = torch.rand(1, 1, 24, 24)
    torch.testing.assert_close(network.eval()(image), model.network(image))


def test_inference_refuses_empty_folders_and_settings_that_the_weights_do_not_fit(
    moved, blobs, tmp_path
):
    (tmp_path / "empty").mkdir()
    base = {"bundle_root": str(moved), "output_dir": str(tmp_path / "out"), "manifest": str(blobs)}
    for options, words in [
        ({"manifest": None, "dataset_dir": str(tmp_path / "empty")}, "no scan was found"),
        ({"model::widths": [8, 32]}, "do not fit.*model.widths"),
        ({"network_def::encoder::widths": [8, 32]}, "do not fit"),
        ({"data::spacing_mm": [3, 3]}, "do not fit.*data.spacing_mm"),
        ({"bundle_root": str(tmp_path)}, "is not a run"),
    ]:
        with pytest.raises(MedisentError, match=words):
            bundle_run(moved / "configs/inference.json", **base | options)


def test_weights_load_strictly_and_safely(moved):
    path = moved / "models/model.pt"
    weights = torch.load(path)
    for content, words in [
        (dict(list(weights.items())[1:]), "do not fit.*absent in the file"),
        ({"model": weights}, "do not fit"),
        ({name: tensor * torch.nan for name, tensor in weights.items()}, "NaN"),
        ({"path": path}, "not a file of plain tensors"),
    ]:
        torch.save(content, path)
        with pytest.raises(MedisentError, match=words):
            medisent.load(moved)


def test_a_run_of_a_later_format_is_refused(moved):
    (moved / "provenance.json").write_text('{"format_version": 99}')
    with pytest.raises(MedisentError, match="Upgrade"):
        medisent.load(moved)


@pytest.mark.parametrize(
    ("name", "settings", "options", "written"),
    [
        ("harmonisation", {}, {"site": "b"}, "harmonised.csv"),
        ("midnet", {"model::target": "domain"}, {}, "scans.csv"),
        ("infogan", {"model::categories": 3}, {}, "codes.csv"),
        (
            "counterfactual",
            {"model::graph": {"lv_ml": ["domain"]}, "model::centred": "label"},
            {"do": "domain=b"},
            "counterfactuals.csv",
        ),
    ],
)
def test_bundles_without_masks_train_resume_tune_and_infer(
    blobs, tmp_path, name, settings, options, written
):
    run, out, given = tmp_path / "run", tmp_path / "out", {"manifest": str(blobs)}
    for steps in (2, 4):
        typed = TYPED | settings | {"training::steps": steps, "resume": True}
        bundle_run(BUNDLES / name / "configs/train.json", **given, **typed, output_dir=str(run))
    assert provenance(run)["steps"] == 4
    tuned = medisent.train(str(run), blobs, tmp_path / "tuned", None, {"training.steps": 1})
    given |= {"bundle_root": str(tuned), "output_dir": str(out)}
    bundle_run(tuned / "configs/inference.json", **given, **options)
    assert {row["subject"] for row in read_rows(out / written)} == {"s5", "s6", "s7"}
    if name == "midnet":
        bundle_run(tuned / "configs/evaluate.json", **given, overwrite=True)
        assert [row["domain"] for row in read_rows(out / "summary.csv")] == ["all", "a", "b"]
