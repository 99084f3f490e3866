import pytest
import torch
from monai.losses import DiceLoss
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from medisent.losses.disentanglement import disagreement, edge_share, gaussian_kl
from medisent.losses.segmentation import dice_cross_entropy


@pytest.fixture
def logits():
    return torch.randn(3, 3, 6, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def label():
    return torch.randint(3, (3, 6, 5), generator=torch.Generator().manual_seed(1))


def binary(label):
    return one_hot(label, 3).movedim(-1, 1).float()


def test_with_full_labels_it_is_monais_dice_plus_torchs_cross_entropy(logits, label):
    dice = DiceLoss(False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    found = dice_cross_entropy(logits.softmax(1), label, torch.ones(3, 2, dtype=bool))
    assert_close(found, dice(logits, label[:, None]) + cross_entropy(logits, label))


def test_predicting_a_class_that_a_row_does_not_label_costs_nothing(label):
    partial, lv_only = label * (label == 2), torch.tensor([[False, True]] * 3)
    assert dice_cross_entropy(binary(label), partial, lv_only) == pytest.approx(0, abs=1e-5)
    assert dice_cross_entropy(binary(label), partial, torch.ones_like(lv_only)) > 1
    assert dice_cross_entropy(binary(label.clamp(max=1)), partial, lv_only) > 1


def test_ignored_voxels_get_no_gradient(logits, label):
    label[:, :3] = -1
    loss = dice_cross_entropy(
        logits.requires_grad_().softmax(1), label, torch.ones(3, 2, dtype=bool)
    )
    (gradient,) = torch.autograd.grad(loss, logits)
    assert not gradient[:, :, :3].any()
    assert gradient[:, :, 3:].all()


def test_kl_agrees_with_torch_distributions(logits):
    mean, log_var = logits[0, :2]
    exact = kl_divergence(Normal(mean, (log_var / 2).exp()), Normal(0.0, 1.0))
    assert_close(gaussian_kl(mean, log_var), exact.sum(1).mean())


def test_disagreement_counts_changed_voxels_and_punishes_vagueness(label):
    other = label.roll(1, 0)
    assert_close(disagreement(binary(label), binary(other)), (label != other).float().mean())
    assert disagreement(*[torch.full((1, 4, 2, 2), 0.25)] * 2) == 0.375


def test_edge_share_of_solid_striped_and_chequered_maps():
    x, y = torch.meshgrid(torch.arange(6), torch.arange(6), indexing="ij")
    assert [edge_share(binary(m[None])) for m in (x * 0, x % 2, (x + y) % 2)] == [0, 0.5, 1]
