"""Two ranks under torchrun, of which one is killed on the way."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import medisent
from medisent.apps.representation.phantoms import write_beating_phantom
from medisent.catalogue.bundles import bundle_names
from medisent.engine.feed import Feed
from tests.apps.pseudo_healthy.test_pseudo_healthy import write_heads
from tests.engine.on_ranks import BUNDLES, JOINED, without_noise
from tests.engine.test_trainer import checkpoint, outcome
from tests.helpers import TINY, provenance, read_rows, write_blobs, write_rows
from tests.modalities import write_pairs, write_two_modalities

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the interface `lo`")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rows = read_rows(write_blobs(folder / "blobs", ["train"] * 4 + ["val"] * 3 + ["test"] * 2))
    write_rows(folder / "broken.csv", [*rows[:3], rows[3] | {"image": "absent.nii"}, rows[4]])
    write_two_modalities(folder / "modalities")
    write_pairs(folder / "pairs")
    write_heads(folder / "heads")
    write_beating_phantom(folder / "cines", count=12)
    launch = "--nproc-per-node", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1"
    words = "torch.distributed.run", *launch, "--master-port", free_port()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, words), "-m", "tests.engine.on_ranks", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    (folder / "stderr").write_text(done.stderr)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", bundle_names())
def test_ranks_end_with_identical_weights(folder, name):
    about = provenance(folder / "out" / name)
    assert about["weights_sha256"] == [medisent.load(folder / "out" / name).weights_sha256] * 2
    assert (name in BUNDLES, about["finished"]) == (True, True)
    assert "round differently" not in (folder / "stderr").read_text()


@pytest.mark.parametrize("name", JOINED)
def test_they_match_one_process_on_the_joined_batch(folder, tmp_path, monkeypatch, name):
    def weights(run):
        state = checkpoint(run)["method"]
        return torch.cat([tensor.flatten() for tensor in state.values()])

    def joined(self, step):
        feeds = (Feed(self.dataset, seed=0, rank=rank, device=self.device) for rank in range(2))
        a, b = (take(feed, step) for feed in feeds)
        fields = [key for key, value in a._asdict().items() if torch.is_tensor(value)]
        return a._replace(**{key: torch.cat([getattr(a, key), getattr(b, key)]) for key in fields})

    take, given = Feed.take, (name, folder / "blobs/manifest.csv")
    with without_noise():
        alone = medisent.train(*given, tmp_path / "alone", None, JOINED[name], device="cpu")
        monkeypatch.setattr(Feed, "take", joined)
        both = medisent.train(*given, tmp_path / "both", None, JOINED[name], device="cpu")
    shared = folder / f"out/joined_{name}"
    near, far = ((weights(shared) - weights(other)).abs().max() for other in (both, alone))
    assert near < 1e-4 < 3e-3 < far
    ours, theirs = (read_rows(run / "history.csv")[-1] for run in (shared, both))
    for key in ("loss", "segmentation", "val_dice"):
        assert float(ours[key]) == pytest.approx(float(theirs[key]), abs=2e-4)


def test_a_run_that_lost_a_rank_resumes_to_the_same_end(folder):
    assert outcome(folder / "out/killed") == outcome(folder / "out/sdnet")
    assert checkpoint(folder / "out/killed")["pseudo"]["turn"]


def test_rank_0_alone_writes_and_validation_is_shared_out(folder, ranks):
    assert (len(ranks[0]["wrote"]) > 100, ranks[1]["wrote"]) == (True, [])
    assert [rank["validated"] for rank in ranks] == [2 * 2, 2 * 1]
    assert len(provenance(folder / "out/a")["weights_sha256"]) == 2


def test_nodes_need_no_common_disk(folder):
    about = provenance(folder / "out/disk0")
    assert (about["steps"], len(set(about["weights_sha256"]))) == (4, 1)
    assert not (folder / "out/disk1").exists()


def test_ranks_that_drift_apart_are_brought_back(folder, ranks):
    assert "round differently" in ranks[0]["warned"][0]
    assert len(set(provenance(folder / "out/drifted")["weights_sha256"])) == 1


def test_what_one_rank_refuses_all_do(folder, ranks):
    for rank in ranks:
        expected = "already holds", "absent.csv", "Rank 1 has a different"
        assert all(words in text for words, text in zip(expected, rank["refusals"], strict=True))
    assert not {"b", "c", "adapted"} & {path.name for path in (folder / "out").iterdir()}


def test_batches_are_shared_out_and_give_what_one_process_does(folder, ranks, cli, tmp_path):
    assert [rank["codes"] for rank in ranks] == [[1, 1, 2]] * 2
    names = [[Path(path).name for path in rank["inferred"]] for rank in ranks]
    masks = [[name[:2] for name in of_rank if name[2:] == ".nii.gz"] for of_rank in names]
    assert masks == [["s0", "s2", "s4", "s7"], ["s1", "s8"]]
    assert {name[:2] for name in names[1]} == {"s1", "s8"}  # the shared files are rank 0's
    given = folder / "broken.csv", "--model", folder / "out/sdnet", "--split", "all", "--device=cpu"
    cli("segment", *given, "--no-report", "-o", tmp_path / "masks")
    cli("evaluate", *given, "-o", tmp_path / "scores")
    for file in ("masks/measures.csv", "scores/scores.csv", "scores/summary.csv"):
        assert read_rows(folder / "out" / file) == read_rows(tmp_path / file)
    ours, theirs = (medisent.read_volume(o / "masks/s1.nii.gz") for o in (folder / "out", tmp_path))
    np.testing.assert_array_equal(ours.array, theirs.array)


def test_the_other_batches_are_whole(folder, ranks):
    assert [(rank["translate"], rank["pseudo-healthy"]) for rank in ranks] == [(0, 0)] * 2
    for verb, files in (("translate", 2), ("pseudo-healthy", 2 * 3), ("register", 2 * 4)):
        assert len(list((folder / "out" / verb).rglob("*.nii.gz"))) == files
        assert list((folder / "out" / verb).rglob("report.html"))


def test_each_rank_of_a_node_asks_for_its_own_gpu(monkeypatch, blobs, tmp_path):
    monkeypatch.setenv("LOCAL_RANK", "63")
    with pytest.raises(medisent.MedisentError, match="cuda:63"):
        medisent.train("unet", blobs, tmp_path, None, TINY, device="cuda")
