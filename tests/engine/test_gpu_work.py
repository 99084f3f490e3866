"""What keeps a GPU busy, and what the plan does with one. The meta device stands in."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import medisent
from medisent import MedisentError
from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.sdnet.method import SDNetMethod
from medisent.catalogue.bundles import find_bundle
from medisent.catalogue.settings import check_settings, nest
from medisent.data import resident
from medisent.data.cutting import cut
from medisent.data.manifests.manifest import read_manifest
from medisent.engine.devices import choose_device
from medisent.engine.learner import Learner, _clip
from medisent.inference.batch import OUT_OF_MEMORY, noting_failure
from medisent.optimizers import (
    Muon,
    is_wide,
    orthogonalise,
    orthogonalise_by_size,
    orthogonalise_together,
)
from medisent.runs import preparation
from tests.apps.segmentation.test_generalisation import draw, trainer_of
from tests.helpers import TINY, blob, save, seeds, write_rows

CPU, META = torch.device("cpu"), torch.device("meta")


def test_stacked_matrices_get_what_each_gets_alone():
    generator = torch.Generator().manual_seed(0)
    shapes = [(16, 144), (64, 16), (32, 288), (130, 20), (16, 144), (130, 20)]
    matrices = [torch.randn(shape, generator=generator) * 10**n for n, shape in enumerate(shapes)]
    for together in (orthogonalise_together, orthogonalise_by_size):
        assert_close(together(matrices), [*map(orthogonalise, matrices)], atol=2e-3, rtol=0)


@pytest.mark.parametrize("largest", [0.5, 100.0])
def test_clipping_is_torchs(largest):
    weights = [torch.nn.Parameter(torch.zeros(size)) for size in (3, 5)]
    for weight in weights:
        weight.grad = torch.linspace(-1, 2, len(weight))
    ours = [weight.grad.clone() for weight in weights]
    assert_close(_clip(ours, largest), torch.nn.utils.clip_grad_norm_(weights, largest))
    assert_close(ours, [weight.grad for weight in weights])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [] if function.is_view else [function.__name__]
        return function(*args, **(kwargs or {}))


def test_an_sdnet_step_waits_for_nothing_and_muon_multiplies_in_one_stack(
    blobs, tmp_path, monkeypatch
):
    trainer = trainer_of("sdnet", blobs, tmp_path, {"training.steps": 1})
    method = trainer.learner.method.to(META)
    muon = Muon(method.network.parameters())
    learner = Learner(method, muon, None, trainer.settings, META, trainer.ranks)
    learner._autocast = nullcontext  # which the meta device lacks
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    learner.step(trainer.dataset.draw(np.random.default_rng(0), META), 0.5, lambda: None)
    learner.step(trainer.dataset.draw(np.random.default_rng(1), META), 0.5, lambda: None)
    for weight in (weights := list(filter(is_wide, method.parameters()))):
        weight.grad = torch.zeros_like(weight)
    with Operations() as operations:
        muon.step()
        learner.average(2)
    assert len(weights) == 21
    assert len(operations.names) < 3 * len(weights)  # each on its own took 26


def test_losses_that_are_read_late_give_the_same_weights_and_means(blobs, tmp_path):
    overrides = TINY | {"training.steps": 7, "training.validations": 1}
    soon, late = (trainer_of("sdnet", blobs, tmp_path / name, overrides) for name in "ab")
    late.read_every = 4
    soon.run()
    late.run()
    assert_close(late.record.kept, soon.record.kept, rtol=0, atol=0)
    each = [row["loss"] for row in soon.record.history]
    assert {row["step"]: row["loss"] for row in late.record.history} == pytest.approx(
        {1: each[0], 5: np.mean(each[1:5]), 7: np.mean(each[5:])}
    )


def test_a_nan_that_is_read_late_names_its_step_and_is_never_saved(blobs, tmp_path, monkeypatch):
    step = SDNetMethod.step

    def poisoned(self, batch, progress):
        for update in step(self, batch, progress):
            update.terms["kl"] = update.terms["kl"] * (torch.nan if progress == 0.25 else 1)
            yield update

    monkeypatch.setattr(SDNetMethod, "step", poisoned)
    trainer = trainer_of("sdnet", blobs, tmp_path, TINY | {"training.validations": 1})
    trainer.read_every = 25
    with pytest.raises(MedisentError, match="step 2: the loss term 'kl' became NaN"):
        trainer.run()
    assert not (tmp_path / "models/model.pt").exists()


@pytest.fixture(scope="module")
def sampler(blobs, tmp_path_factory):
    overrides = TINY | {"data.artefacts": {"bias_field": 0.3}}
    trainer = trainer_of("sdnet", blobs, tmp_path_factory.mktemp("resident"), overrides)
    yield trainer.dataset
    del trainer  # only now, since its scans go with it


@given(seeds)
def test_a_crop_on_the_device_is_the_hosts(sampler, seed):
    random, case = np.random.default_rng(seed), sampler.labelled[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resident, "_fits", lambda *_: True)
        scans = resident.ResidentScans([case], CPU)
    centre = random.integers(case.shape[1:]).tolist()
    size = random.integers(1, 50, random.integers(2, 4)).tolist()
    for ours, whole in zip(
        scans.crop(case, centre, size), (case.image(), case.label()), strict=True
    ):
        np.testing.assert_array_equal(ours, cut(whole, centre, size))


def test_a_batch_is_the_same_from_the_devices_copy(sampler, monkeypatch):
    batches = []
    for fits in (False, True):
        monkeypatch.setattr(resident, "_fits", lambda *_, fits=fits: fits)
        sampler.resident.clear()
        torch.manual_seed(0)
        batches.append(sampler.draw(np.random.default_rng(0), CPU)[:5])
        assert (sampler.labelled[0] in sampler.resident[CPU]) == fits
    assert_close(*batches, rtol=0, atol=0)


def test_auto_leaves_apples_gpu_alone_which_needs_its_fallback(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    monkeypatch.setattr(medisent, "HAS_MPS_FALLBACK", True)
    assert (choose_device().type, choose_device("mps").type) == ("cpu", "mps")
    monkeypatch.setattr(medisent, "HAS_MPS_FALLBACK", False)
    with pytest.raises(MedisentError, match="PYTORCH_ENABLE_MPS_FALLBACK=1"):
        choose_device("mps")


def test_a_full_apple_gpu_fails_one_scan_and_not_the_cohort():
    with noting_failure("a", failures := {}):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)")
    assert failures == {"a": OUT_OF_MEMORY}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """By the number of spatial axes, the rows of a scan that is larger than any patch."""
    rows, folder = {}, tmp_path_factory.mktemp("large")
    for dims, shape in {2: (340, 340, 2), 3: (136, 136, 136)}.items():
        label = np.zeros(shape, np.uint8)
        label[40:70, 40:70, -30:] = 1
        row = {"subject": "a", "image": save(folder / f"{dims}.nii", label + 1, np.eye(4))}
        row["label"] = save(folder / f"{dims}_gt.nii", label, np.eye(4))
        rows[dims] = read_manifest(write_rows(folder / f"{dims}.csv", [row]))
    return rows


def planned(rows, device, memory_gb, overrides):
    bundle = find_bundle("sdnet")
    request = preparation.Request.of(bundle, check_settings(bundle).values(), [nest(overrides)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "memory_gb", lambda _: memory_gb)
        return request.prepare(rows, torch.device(device))


@pytest.mark.parametrize(
    ("device", "memory_gb", "overrides", "side", "widths"),
    [
        ("cpu", 80, {}, 96, [16, 32, 64, 128]),
        ("cpu", 80, {"training.minutes": 5000}, 96, [32, 64, 128, 128]),
        ("cuda", 80, {"training.minutes": 2}, 96, [16, 32, 64, 128]),
        ("cuda", 80, {"training.steps": 10**6}, 96, [16, 32, 64, 128]),
        ("cuda", 80, {"data.patch_size": 64}, 64, [16, 32, 64, 128]),
        ("cuda", 4, {"training.minutes": 600}, 96, [32, 64, 128, 128]),
        ("cuda", 8, {"training.minutes": 600}, 192, [32, 64, 128, 256, 320]),
    ],
)
def test_the_plan_follows_the_device_and_the_budget(
    large, device, memory_gb, overrides, side, widths
):
    settings = planned(large[2], device, memory_gb, overrides).settings
    assert (settings.data.patch_size, settings.model.widths) == ([side] * 2, widths)


@pytest.mark.parametrize(
    ("overrides", "decay"),
    [
        ({"training.minutes": 1}, 0.99),
        ({"training.minutes": 2}, 0.997),
        ({"training.minutes": 1, "training.averaging": 0.998}, 0.998),
        ({"training.minutes": 2, "training.averaging": 0.99}, 0.99),
        ({"training.minutes": 2, "training.averaging": 0}, 0),
    ],
)
def test_a_long_budget_lengthens_the_weight_average_unless_it_is_given(large, overrides, decay):
    assert planned(large[2], "cuda", 80, overrides).settings.training.averaging == decay


@pytest.mark.parametrize(
    ("threads", "bfloat16", "overrides", "stem_stride", "levels"),
    [
        (1, False, {"training.minutes": 3}, 2, 4),
        (1, True, {"training.minutes": 3}, 1, 5),
        (8, False, {"training.minutes": 3}, 1, 5),
        (1, True, {"training.minutes": 3, "training.precision": "float32"}, 2, 4),
        (1, False, {}, 1, 5),
        (1, False, {"model.stem_stride": 2}, 2, 4),
    ],
)
def test_a_thin_wall_gets_full_resolution_once_the_processor_can_afford_it(
    tmp_path, monkeypatch, threads, bfloat16, overrides, stem_stride, levels
):
    image, label = blob(0, (128, 128, 2), radius=8)
    files = [save(tmp_path / f"{n}.nii", x, np.eye(4)) for n, x in enumerate((image, label))]
    rows = write_rows(tmp_path / "m.csv", [{"subject": "a", "image": files[0], "label": files[1]}])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(preparation, "uses_bfloat16", lambda *_: bfloat16)
    model = planned(read_manifest(rows), "cpu", 0, overrides).settings.model
    assert (model.stem_stride, len(model.widths)) == (stem_stride, levels)


@pytest.mark.parametrize(("minutes", "widths"), [(1, [16, 32, 64]), (20, [32, 64, 128, 128])])
def test_the_small_network_for_vessels_grows_within_the_default_budget(
    tmp_path, monkeypatch, minutes, widths
):
    label = np.zeros((128, 128, 1), np.uint8)
    label[10:120, 60:62] = 1
    files = [save(tmp_path / f"{n}.nii", x, np.eye(4)) for n, x in enumerate((label + 1, label))]
    rows = write_rows(tmp_path / "m.csv", [{"subject": "a", "image": files[0], "label": files[1]}])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    settings = planned(read_manifest(rows), "cpu", 0, {"training.minutes": minutes}).settings
    assert (settings.data.patch_size, settings.model.widths) == ([64, 64], widths)


@pytest.mark.parametrize(
    ("dims", "memory_gb", "side"), [(2, 7, 192), (2, 22, 320), (3, 7, 80), (3, 22, 128)]
)
def test_what_a_grown_step_keeps_for_its_gradients_fits_the_memory(large, dims, memory_gb, side):
    settings, _, method = planned(large[dims], "cuda", memory_gb, {"training.minutes": 600})
    assert settings.data.patch_size == [side] * dims
    count, kept = settings.training.batch_size, {}
    image = torch.empty(count, 1, *settings.data.patch_size, device=META)
    annotated = torch.empty(count, 1, dtype=bool, device=META)
    batch = Batch(image, image[:, 0].long(), annotated, image[:2], annotated[:, 0], 0)

    def keep(tensor):
        kept[id(tensor)] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        (update,) = method.to(META).step(batch, 0.0)
    assert ("deep_supervision" in update.terms) == (len(settings.model.widths) > 4)
    # In float32. Training in bfloat16 takes about half, and the rest is for gradients and scans.
    assert sum(tensor.nbytes for tensor in kept.values()) < memory_gb * 1e9


@pytest.mark.parametrize("bundle", ["unet", "sdnet"])
def test_deep_supervision_teaches_coarse_levels_and_leaves_the_network_as_it_is(
    blobs, tmp_path, bundle
):
    overrides = TINY | {"model.widths": [8, 8, 8, 8], "model.deep_supervision": True}
    trainer = trainer_of(bundle, blobs, tmp_path / "run", overrides)
    method = trainer.learner.method
    (update,) = method.step(draw(trainer), 0.0)
    update.terms["deep_supervision"].backward()
    unet = getattr(method.network, "anatomy_encoder", method.network)
    assert [level[0].weight.grad is not None for level in unet.up] == [True, True, False]
    trainer.run()
    assert not [
        name for name in medisent.load(tmp_path / "run").network.state_dict() if "deep" in name
    ]
