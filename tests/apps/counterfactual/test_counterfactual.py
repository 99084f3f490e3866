"""The `counterfactual` bundle, on discs whose radius causes their brightness."""

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

import medisent
from medisent import MedisentError
from medisent.networks.causal import CausalModel, Choice, Flow
from tests.helpers import read_rows, save, write_rows

GRAPH = {"brightness": ["radius"], "image": ["radius", "brightness"]}
SMALL = {"model.widths": [8, 16], "model.latents": 4, "model.graph": GRAPH}
SMALL |= {"training.batch_size": 32, "training.steps": 300, "training.validations": 1}


def disc(radius, brightness, shift=0.0):
    x, y = np.indices((16, 16)) - 7.5
    return (brightness * (radius + 0.5 - np.hypot(x - shift, y)).clip(0, 1))[..., None].astype("f4")


def measured(image):
    brightness = np.sort(image.ravel())[-9:].mean()
    return np.sqrt((image > brightness / 2).sum() / np.pi), brightness


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    radii = random.uniform(2.5, 6, 300)
    drawn = np.c_[radii, 30 * radii + random.uniform(10, 70, 300), random.uniform(-1, 1, 300)]
    image = save(folder / "discs.nii", np.stack([disc(*values) for values in drawn], -1), np.eye(4))
    rows = [
        {"subject": n, "image": image, "frame": n, "Radius": radius, "brightness": brightness}
        | {"split": "test" if n < 30 else "train"}
        for n, (radius, brightness, _) in enumerate(drawn)
    ]
    return write_rows(folder / "manifest.csv", rows)


@pytest.fixture(scope="module")
def trained(discs, tmp_path_factory):
    return medisent.train("counterfactual", discs, tmp_path_factory.mktemp("causal"), None, SMALL)


def test_an_effect_follows_its_cause_but_not_the_other_way(trained):
    model, scan = medisent.load(trained), medisent.Volume(disc(3.5, 160, 0.8), np.eye(4))
    known = {"radius": 3.5, "brightness": 160}
    larger = model.counterfactual(scan, known, {"radius": 5})
    assert larger.after["brightness"] == pytest.approx(205, abs=10)
    assert measured(larger.image.array) == pytest.approx((5, 205), rel=0.15)
    assert (larger.image.array[8:] > 80).sum() > (larger.image.array[:8] > 80).sum()  # it stays put
    dimmer = model.counterfactual(scan, known, {"brightness": 120})
    assert dimmer.after["radius"] == 3.5
    assert measured(dimmer.image.array) == pytest.approx((3.5, 120), rel=0.12)
    np.testing.assert_allclose(model.counterfactual(scan, known, known).image.array, scan.array)
    assert "beyond" in model.counterfactual(scan, known, {"radius": 9}).flags[0]


def test_the_code_holds_what_the_attributes_do_not(trained):
    network, causes = medisent.load(trained).network, torch.zeros(2, 2)
    images = torch.tensor(np.stack([disc(4.25, 0.7, by) for by in (-1, 1)])).movedim(3, 1)
    left, right = network.decode(network.encode(images, causes)[0], causes)
    assert torch.cosine_similarity((left - right).ravel(), -images.diff(dim=0).ravel(), 0) > 0.7


def test_only_effectiveness_catches_a_decoder_that_ignores_its_parents(discs, trained, tmp_path):
    def errors(model, **options):
        summary = medisent.evaluate(discs, model, **options).summary.set_index(["set", "of"])
        assert summary["composition"].max() < 1e-6
        return summary.loc["radius", "radius"]

    model = medisent.load(trained)
    measured = errors(model, output_dir=tmp_path)
    assert measured["error"] < 0.4 * measured["error_unchanged"]
    assert measured["reversibility"] < 0.3 * measured["change"]
    model.network.generator.seed[0].weight[:, 4:] = model.network.encoder.head[0].weight[:, -2:] = 0
    model.network.gain.weight[:] = 0
    deaf = errors(model)
    assert deaf["reversibility"] < 1e-6
    assert deaf["error"] == pytest.approx(deaf["error_unchanged"], rel=1e-4)


def test_the_command_writes_synthetic_scans_and_their_attributes(discs, trained, cli, tmp_path):
    scan = save(tmp_path / "one.nii", disc(3, 130), np.eye(4))
    given = "counterfactual", scan, "--model", trained, "-o", tmp_path / "out"
    for more, words in [
        ((), "Say what to set"),
        (("--do", "radus=4"), "Did you mean 'radius'"),
        (("--do", "radius=wide"), "must be a number"),
        (("--do", "radius=4"), "--given"),
    ]:
        code, text = cli(*given, *more)
        assert (code, words in text) == (2, True), text
    assert cli(*given, "--do", "Radius=4,5", "--given", "radius=3, brightness=130")[0] == 0
    (row,) = read_rows(tmp_path / "out/counterfactuals.csv")
    assert (row["radius"], row["original radius"]) == ("4.5", "3.0")
    assert medisent.read_volume(tmp_path / "out" / row["image"]).synthetic
    assert list(medisent.export(trained, tmp_path / "exported")) == ["bundle"]
    with pytest.raises(MedisentError, match="--format bundle"):
        medisent.export(trained, tmp_path / "exported", "onnx")


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("{radius: [brightness], brightness: [radius]}", "cycle: .* causes"),
        ("{radius: radius}", "cycle"),
        ("{image: [raduis]}", "Did you mean 'radius'"),
        ("{radius: [image]}", "cannot be a cause"),
    ],
)
def test_a_bad_graph_is_refused(discs, tmp_path, graph, words):
    (tmp_path / "graph.yaml").write_text(f"model:\n  graph: {graph}")
    with pytest.raises(MedisentError, match=words):
        medisent.train("counterfactual", discs, tmp_path / "run", str(tmp_path / "graph.yaml"))
    assert not (tmp_path / "run").exists()


@torch.no_grad()
def test_a_flow_is_a_density_whose_noise_can_be_recovered():
    torch.manual_seed(0)
    flow, values = Flow(2), torch.linspace(-12, 12, 4801)[:, None]
    parents, others = torch.randn(2, 1, 2).expand(2, 4801, 2)
    assert (-flow.negative_log_likelihood(values, parents)).exp().sum() * 0.005 == pytest.approx(
        1, abs=0.01
    )
    back = flow.rerun(flow.rerun(values, parents, others), others, parents)
    assert (back - values).abs().max() < 0.01


@torch.no_grad()
def test_a_category_changes_only_to_one_that_gained_on_it():
    choice, had = Choice(3, 3), one_hot(torch.arange(3)).float()
    choice._logs = lambda parents: parents.log_softmax(1)
    even, skewed = torch.zeros(3, 3), torch.tensor([[0, 0, 4.0]] * 3)
    assert choice.rerun(had, even, even).equal(had)
    assert choice.rerun(had, even, skewed).argmax(1).tolist() == [2, 2, 2]
    assert choice.rerun(had, skewed, even).argmax(1).tolist()[:2] == [0, 1]


def test_sparsity_presses_on_numbers_and_spares_categories():
    network = CausalModel([3, 0], [[], [], [0, 1]], 1, [8, 8], [4], 2)
    network.reliance().backward()
    pressed = network.generator.seed[0].weight.grad.any(0)
    assert pressed.tolist() == [False] * (2 + 3) + [True]
