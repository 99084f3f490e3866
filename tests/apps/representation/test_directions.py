"""Latent directions, in decoders whose true ones are known, and through `explain`."""

import json

import pytest
import torch
from torch import nn

import medisent
from medisent import MedisentError
from medisent.apps.representation import directions
from tests.helpers import TINY, read_rows, write_rows
from tests.modalities import MUNIT, write_two_modalities


@pytest.fixture
def known():
    """Two spots' brightnesses follow the first two rows of a rotation. The rest does nothing."""
    torch.manual_seed(0)
    truth, codes = torch.linalg.qr(torch.randn(4, 4))[0], torch.randn(2000, 4)
    network = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 2, bias=False))
    network[0].weight.data = truth[:2] * torch.tensor([[2.0], [1]])
    network[1].weight.data = torch.tensor([[0.15, 0], [0, 0.6]])
    spots = torch.zeros(2, 1, 8, 8)
    spots[0, :, :4], spots[1, :, 4:] = 1, 1

    def render(_, code):
        return torch.tensordot(network(code), spots, 1)

    network.requires_grad_(False)
    return directions.Decoder(render(None, codes), codes, render, network), truth


def test_sefa_ranks_by_the_first_layer_and_ganspace_by_the_later_ones(known):
    decoder, truth = known
    assert ((directions.sefa(decoder, 2) * truth[[0, 1]]).sum(1).abs() > 0.99).all()
    assert ((directions.ganspace(decoder, 2) * truth[[1, 0]]).sum(1).abs() > 0.99).all()


def test_disco_parts_two_directions_that_begin_alike(known, monkeypatch):
    decoder, truth = known
    start = torch.tensor([[0.75, 0.65], [0.65, 0.75]]) @ truth[:2]
    monkeypatch.setattr(directions, "sefa", lambda *_: start)
    monkeypatch.setattr(directions, "STEPS", 200)
    first, second = directions.disco(decoder, 2)
    assert start[0] @ start[1] > 0.97
    assert torch.cosine_similarity(truth[:2] @ first, truth[:2] @ second, 0).abs() < 0.6


def test_the_deciding_direction_is_that_of_what_the_classifier_reads(known):
    decoder, truth = known
    (found,) = directions.deciding(decoder, lambda images: -images[:, 0, 6, 0])
    assert found @ truth[1] < -0.99


def test_explain_draws_them_for_a_code_a_style_and_a_classifier(
    blobs, run, cli, tmp_path, monkeypatch, short_decoders
):
    monkeypatch.setattr(directions, "STEPS", 2)
    views = TINY | {"data.patch_size": 16}
    judge = medisent.train(
        "midnet", blobs, tmp_path / "j", None, views | {"model.target": "domain"}
    )
    gan = medisent.train(
        "infogan", blobs, tmp_path / "g", None, views | {"model.generator": "style"}
    )
    code, text = cli("explain", run, blobs, "-o", tmp_path, "--classifier", judge)
    assert code == 0, text
    found = json.loads((tmp_path / "directions.json").read_text())
    chances = found["classifier"]["probabilities"]
    assert (len(found["sefa"][0]), chances[-1] > chances[0]) == (16, True)
    assert (tmp_path / "directions.html").read_text().count("data:image/png") == 4
    found = medisent.explain(gan, blobs, directions=True).scores["directions"]
    assert set(found) == {"ganspace", "sefa", "disco"}
    with pytest.raises(MedisentError, match="cannot classify"):
        medisent.explain(gan, blobs, classifier=run)


def test_a_translators_style_has_directions_too(tmp_path, monkeypatch, short_decoders):
    monkeypatch.setattr(directions, "STEPS", 2)
    manifest = write_two_modalities(tmp_path)
    run = medisent.train("munit", manifest, tmp_path / "r", None, MUNIT | {"data.source": "a"})
    labelled = write_rows(
        tmp_path / "a.csv", [r for r in read_rows(manifest) if r["modality"] == "a"]
    )
    found = medisent.explain(run, labelled, split="all", directions=True).scores["directions"]
    assert torch.tensor(found["disco"]).norm(dim=1).tolist() == pytest.approx([1] * 4)
