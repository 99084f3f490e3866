import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from monai.engines import SupervisedTrainer

import medisent
from medisent import MedisentError
from medisent.apps.segmentation.sdnet.method import SDNetMethod
from medisent.apps.segmentation.unet import UNetMethod
from medisent.engine import trainer
from medisent.engine.settings import TrainingSettings
from medisent.optimizers import Muon
from tests.helpers import TINY, provenance, read_rows, write_rows

#: Every source of randomness and state: two optimizers, Gumbel noise, TorchIO and unlabelled rows.
BUSY = TINY | {
    "model.adversary": True,
    "model.binarisation": "gumbel",
    "data.labelled": 2,
    "data.artefacts": {"bias_field": 0.2},
    "training.steps": 12,
    "training.checkpoint_seconds": 0,
}


def checkpoint(run):
    return torch.load(run / "state/checkpoint.pt", weights_only=True)


def outcome(run):
    history = [{**row, "seconds": 0} for row in read_rows(run / "history.csv")]
    weights = torch.load(run / "models/model.pt", weights_only=True)
    return provenance(run)["weights_sha256"], history, {k: v.tolist() for k, v in weights.items()}


@pytest.fixture(scope="module")
def unbroken(blobs, tmp_path_factory):
    return outcome(medisent.train("sdnet", blobs, tmp_path_factory.mktemp("run"), overrides=BUSY))


@pytest.mark.parametrize("writes", [3, 16, 26, 47, 71, 73])
def test_a_run_stopped_at_any_write_resumes_to_the_same_end(
    blobs, tmp_path, monkeypatch, unbroken, writes
):
    countdown, sync = iter(range(writes, -1000, -1)), os.fsync

    def interrupted(descriptor):
        if next(countdown) == 0:
            raise KeyboardInterrupt
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupted)
        with pytest.raises(KeyboardInterrupt):
            medisent.train("sdnet", blobs, tmp_path, overrides=BUSY)
    assert (
        outcome(medisent.train("sdnet", blobs, tmp_path, overrides=BUSY, resume=True)) == unbroken
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_process_resumes_to_the_same_end(blobs, tmp_path, unbroken):
    script = f"""
import time, torch, medisent
from medisent.apps.segmentation.sdnet.method import SDNetMethod
torch.set_num_threads(1)
step = SDNetMethod.step
SDNetMethod.step = lambda self, b, p: time.sleep(600) if p > 0.6 else step(self, b, p)
medisent.train("sdnet", {str(blobs)!r}, {str(tmp_path)!r}, overrides={BUSY!r})
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            while not (tmp_path / "provenance.json").exists():
                assert process.poll() is None
                time.sleep(0.02)
            with pytest.raises(MedisentError, match="Another process"):
                medisent.train("sdnet", blobs, tmp_path, resume=True)
        finally:
            process.send_signal(signal.SIGKILL)
    assert not provenance(tmp_path)["finished"]
    assert outcome(medisent.train("sdnet", blobs, tmp_path, resume=True)) == unbroken


def test_the_seed_decides_the_weights_and_torchs_generator_is_left_alone(blobs, tmp_path, unbroken):
    state = torch.get_rng_state()
    other = medisent.train("sdnet", blobs, tmp_path, overrides=BUSY | {"training.seed": 1})
    assert outcome(other)[0] != unbroken[0]
    assert torch.equal(state, torch.get_rng_state())


def test_resuming_may_extend_the_budget_and_change_nothing_else(blobs, tmp_path):
    run = medisent.train("unet", blobs, tmp_path / "run", overrides=TINY)
    with pytest.raises(MedisentError, match="--resume"):
        medisent.train("unet", blobs, run, overrides=TINY)
    with pytest.raises(MedisentError, match=r"a different training\.seed"):
        medisent.train("unet", blobs, run, overrides={"training.seed": 3}, resume=True)
    with pytest.raises(MedisentError, match="other scans"):
        medisent.train(
            "unet", write_rows(tmp_path / "m.csv", read_rows(blobs)[1:]), run, resume=True
        )
    assert provenance(medisent.train("unet", blobs, run, resume=True))["steps"] == 4
    medisent.train("unet", blobs, run, overrides={"training.steps": 6}, resume=True)
    assert [row["step"] for row in read_rows(run / "history.csv")] == list("123456")
    medisent.train("unet", blobs, run, overrides=TINY | {"training.steps": 2}, overwrite=True)
    assert provenance(run)["steps"] == 2


def test_a_nan_stops_the_run_names_the_term_and_keeps_the_checkpoint(blobs, tmp_path, monkeypatch):
    step = SDNetMethod.step

    def poisoned(self, batch, progress):
        for update in step(self, batch, progress):
            if progress >= 0.75:
                update.terms["kl"] = update.terms["kl"] * torch.nan
            yield update

    monkeypatch.setattr(SDNetMethod, "step", poisoned)
    with pytest.raises(MedisentError, match=r"step 4: the loss term 'kl' became NaN.*is kept"):
        medisent.train("sdnet", blobs, tmp_path, overrides=TINY)
    assert checkpoint(tmp_path)["record"]["step"] == 2
    kept = medisent.load(tmp_path, overrides={"model.allow_unfinished": True})
    assert kept.classes == {"myo": 1, "lv": 2}


@pytest.mark.parametrize(
    ("step_seconds", "validation_seconds", "validations", "steps"),
    [(50, 100, 2, 8), (20, 1, 5, 30), (20, 50, 5, 25)],
    ids=["its time counts", "quick ones all run", "slow ones are skipped"],
)
def test_validation_keeps_within_a_budget_in_minutes(
    blobs, tmp_path, monkeypatch, step_seconds, validation_seconds, validations, steps
):
    class Clock:
        now = time.monotonic()

        def monotonic(self):
            return self.now

    def taking(seconds, work):
        def timed(*arguments):
            clock.now += seconds
            return work(*arguments)

        return timed

    clock = Clock()
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(UNetMethod, "step", taking(step_seconds, UNetMethod.step))
    monkeypatch.setattr(UNetMethod, "validate", taking(validation_seconds, UNetMethod.validate))
    budget = {"training.steps": None, "training.minutes": 9.9, "training.validations": validations}
    found = provenance(medisent.train("unet", blobs, tmp_path, overrides=TINY | budget))
    assert (found["steps"], found["finished"]) == (steps, True)
    validated = [row for row in read_rows(tmp_path / "history.csv") if row["val_dice"]]
    assert len(validated) == (5 if validation_seconds == 1 else 2)


@pytest.mark.parametrize(("keep", "step"), [("best", 2), ("last", 4)])
def test_validation_picks_the_weights(blobs, tmp_path, monkeypatch, caplog, keep, step):
    caplog.set_level("INFO", "medisent")
    scores, seen = iter([0.9, 0.5]), []

    def validate(self, cases, each):
        seen.append((len(cases), self.network.head.bias.clone()))
        return {"dice": next(scores)}

    monkeypatch.setattr(UNetMethod, "validate", validate)
    run = medisent.train("unet", blobs, tmp_path, overrides=TINY | {"training.keep": keep})
    count, bias = seen[step // 2 - 1]
    assert (provenance(run)["kept_step"], count) == (step, 1)
    assert ("and kept the weights of step 2," in caplog.text) == (keep == "best")
    assert torch.equal(medisent.load(run, "cpu").network.head.bias, bias)


def test_shipped_weights_are_the_moving_average(blobs, tmp_path, monkeypatch):
    live, step = [], UNetMethod.step

    def watched(self, batch, progress):
        yield from step(self, batch, progress)
        live.append(self.network.head.bias.detach().cpu().clone())

    monkeypatch.setattr(UNetMethod, "step", watched)
    overrides = TINY | {"training.steps": 30, "training.averaging": 0.7, "training.keep": "last"}
    shipped = medisent.load(medisent.train("unet", blobs, tmp_path, overrides=overrides), "cpu")
    average = live[0]
    for count, bias in enumerate(live, 1):
        average = average + max(0.3, 10 / (count + 9)) * (bias - average)
    torch.testing.assert_close(shipped.network.head.bias, average)
    assert not torch.allclose(average, live[-1])


def test_an_update_reaches_its_own_group_alone(blobs, tmp_path):
    silent = {"training.weights.critic": 0, "training.weight_decay": 0, "training.ramped": []}
    run = medisent.train("sdnet", blobs, tmp_path, overrides=BUSY | silent | {"training.steps": 2})
    first = medisent.load(run).settings.build().critic[0].bias
    assert torch.equal(checkpoint(run)["method"]["critic.0.bias"], first)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_changes_the_arithmetic_but_not_the_result(blobs, tmp_path, device):
    losses = []
    for precision in ("float32", "bfloat16"):
        overrides = BUSY | {"training.precision": precision, "training.steps": 2}
        run = medisent.train(
            "sdnet", blobs, tmp_path / precision, overrides=overrides, device=device
        )
        losses.append(float(read_rows(run / "history.csv")[0]["loss"]))
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert medisent.load(run, device).segment(blobs.with_name("s5.nii.gz")).array.shape == (
        32,
        28,
        4,
    )


def test_it_is_a_supervised_trainer():
    assert issubclass(trainer.Trainer, SupervisedTrainer)


def test_ramps():
    settings = TrainingSettings(weights={"a": 2, "b": 2}, ramped=["a"], ramp=(0.2, 0.4))
    assert [settings.weight("a", p) for p in (0, 0.3, 0.9)] == pytest.approx([0, 1, 2])
    assert settings.weight("b", 0) == 2


@pytest.mark.parametrize("shape", [(16, 32, 3, 3), (64, 16, 1, 1)])
def test_muon_steps_along_the_gradients_polar_factor(shape):
    weight = torch.nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 50
    Muon([weight], muon_lr=1, momentum=0.9, weight_decay=0).step()
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    core = left.T @ -weight.detach().flatten(1) @ right.T
    torch.testing.assert_close(core, torch.eye(16), atol=0.35, rtol=0)
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-3, rtol=0)
