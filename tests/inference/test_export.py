"""Runs in other programs."""

import io
import json
import shutil
import zipfile

import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
from monai.data import MetaTensor, load_net_with_metadata
from torch.testing import assert_close

import medisent
from medisent import MedisentError
from medisent.catalogue.bundles import bundle_names
from medisent.networks import graphs
from medisent.resources import BUNDLES
from tests.apps.test_methods import build
from tests.bundle.test_bundles import _restore_logging  # noqa: F401
from tests.hearts import phantom_cine
from tests.helpers import TINY

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:")


def in_onnx(content, image):
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(["pred"], {"image": image.numpy()})[0])


@pytest.mark.parametrize(
    ("name", "model"),
    [
        (name, {})
        for name in bundle_names()
        if name not in ("registration", "counterfactual", "harmonisation")
    ]
    + [
        ("registration", {"levels": 2, "level_steps": 1}),
        ("registration", {"levels": 1, "level_steps": 1, "spatial_dims": 3}),
        ("sdnet", {"read_tied": True, "spatial_dims": 3, "local_contrast": 4}),
    ],
)
def test_every_network_exports_with_free_sizes(name, model):
    network, dims = build(name, **model)[1].network.eval(), model.get("spatial_dims", 2)
    channels, fixed = (
        1 + (name in ("registration", "dafnet")),
        name in ("vae", "infogan", "sequential_vae"),
    )
    images = graphs.sample_images(channels, [16] * dims, fixed=fixed)
    other = (
        torch.rand(5, 1, 16, 16)
        if fixed
        else graphs.sample_images(channels, [35, 18, 21][:dims])[2]
    )
    wanted, found = network(other), in_onnx(graphs.to_onnx(network, images, {})[0], other)
    assert found.shape == wanted.shape
    assert torch.isclose(found, wanted, atol=1e-3).float().mean() > 0.99
    assert graphs.to_torchscript(network, images, {})[1] < 1e-4


@pytest.mark.parametrize("convert", [graphs.to_onnx, graphs.to_torchscript])
def test_a_network_that_fixes_a_size_is_caught(convert):
    class Fixing(torch.nn.Module):
        def forward(self, image):
            return image * int(image.shape[2])

    with pytest.raises(MedisentError, match="a different output than in torch"):
        convert(Fixing(), graphs.sample_images(1, [16, 16]), {})


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    paths = medisent.export("cardiac_cine", folder := tmp_path_factory.mktemp("exported"))
    shutil.unpack_archive(paths["bundle"], folder)
    return folder


@pytest.fixture(scope="module")
def trained():
    return medisent.load("cardiac_cine", "cpu")


def test_each_file_holds_the_trained_network(exported, trained):
    image = trained.prepare([phantom_cine()[0].at(1)])["image"].movedim(3, 0)[2:5].contiguous()
    script, metadata, files = load_net_with_metadata(
        str(exported / "model.ts"), more_extra_files=["inference.json"]
    )
    assert metadata["network_data_format"]["outputs"]["pred"]["channel_def"]["3"] == "lv"
    assert json.loads(files["inference.json"])["data"]["spacing_mm"] == [1.4, 1.4]
    outputs = [script(image), in_onnx(str(exported / "model.onnx"), image)]
    for home in (exported, BUNDLES):
        for kind in ("train", "inference"):
            given = {"bundle_dir": home, "workflow_type": kind, "device": "cpu"}
            outputs.append(monai.bundle.load("cardiac_cine", **given)(image))
    for output in outputs:
        assert_close(output, trained.network(image), atol=1e-3, rtol=1e-3)


def test_the_zip_has_what_the_model_zoo_asks_for(exported, trained):
    folder = exported / "cardiac_cine"
    for file in ("LICENSE", "docs/README.md", "docs/data_license.txt", "models/model.ts"):
        assert 0 < (folder / file).stat().st_size < 25_000_000
    metadata = json.loads((folder / "configs/metadata.json").read_text())
    assert metadata["version"] in metadata["changelog"]
    assert {"schema", "task", "authors", "copyright", "required_packages_version"} <= set(metadata)
    assert medisent.load(folder).review.styles == trained.review.styles


def test_a_zip_holds_no_state_and_no_subject(blobs, tmp_path, cli):
    overrides = TINY | {"data.labelled": ["s1", "s2"]}
    run = medisent.train("unet", blobs, tmp_path / "my run", None, overrides)
    (run / "docs/notes.txt").write_text("private")
    assert cli("export", run, "-o", tmp_path / "out", "--format", "bundle")[0] == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["my_run.zip"]
    with zipfile.ZipFile(tmp_path / "out/my_run.zip") as archive:
        assert not [name for name in archive.namelist() if "state" in name or "notes" in name]
        assert not [name for name in archive.namelist() if b'"s1"' in archive.read(name)]
        archive.extractall(tmp_path)
    assert medisent.load(tmp_path / "my_run").fingerprint == medisent.load(run).fingerprint
    for options, words in [((), "exists already"), (("--format", "onx"), "Did you mean 'onnx'")]:
        code, text = cli("export", run, "-o", tmp_path / "out", *options)
        assert (code, words in text) == (2, True)


def test_deploy_finds_the_configs_and_a_device_in_the_archive(exported):
    """`tests/hosts` runs the programs themselves."""
    with zipfile.ZipFile(exported / "model.ts") as archive:
        parser = monai.bundle.ConfigParser(json.loads(archive.read("model/extra/inference.json")))
    assert torch.device(parser.get_parsed_content("device")).type in ("cpu", "cuda")


@pytest.mark.parametrize(
    ("name", "model"), [("dafnet", {}), ("registration", {}), ("unet", {"local_contrast": 4})]
)
def test_torchscript_follows_its_input_to_another_device(name, model):
    images = graphs.sample_images(1 + (name != "unet"), [16, 16])
    content = graphs.to_torchscript(build(name, **model)[1].network.eval(), images, {})[0]
    script = torch.jit.load(io.BytesIO(content))
    assert '"cpu"' not in str(script.inlined_graph)
    for module in script.modules():  # a script's own `to` cannot go to this device
        for key, tensor in [*module.named_parameters("", False), *module.named_buffers("", False)]:
            module._c.setattr(key, tensor.to("meta"))
    with torch.jit.optimized_execution(False):
        assert script(images[1].to("meta")).device.type == "meta"


@pytest.mark.parametrize("space", ["RAS", "LPS"])
def test_the_three_ids_alone_give_the_mask_of_a_tensor(exported, trained, space):
    parser, scan = monai.bundle.ConfigParser(), phantom_cine()[0].at(1)
    parser.read_config(exported / "cardiac_cine/configs/inference.json")
    before, inferer, after = map(
        parser.get_parsed_content, ("preprocessing", "inferer", "postprocessing")
    )
    affine = np.diag([-1, -1, 1, 1]) @ scan.affine if space == "LPS" else scan.affine
    item = before({"image": MetaTensor(scan.array.astype(np.float32), affine, {"space": space})})
    output = inferer(inputs=item["image"][None], network=torch.jit.load(exported / "model.ts"))
    assert (
        after({"pred": output[0]} | item)["pred"][0] == trained.segment(scan).array
    ).mean() > 0.9999
