import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from medisent import MedisentError, Volume
from medisent.data.cleanup import largest_component
from medisent.data.grid import NetworkGrid, normalise
from medisent.data.orientation import Orientation
from medisent.data.phantoms.heart import VENDORS, cine_phantom
from medisent.data.settings import DataSettings
from medisent.metrics.segmentation import dice
from tests.helpers import blob, oblique, ramp, reorder, seeds


@given(
    seed=seeds, order=st.permutations([0, 1, 2]), flips=st.tuples(*[st.sampled_from([1, -1])] * 3)
)
def test_the_files_axis_order_does_not_reach_the_network(seed, order, flips):
    volume = Volume(ramp(), oblique((1.4, 1.5, 6), seed))
    other = Volume(*reorder(volume.array, volume.affine, order, flips))
    ours, theirs = Orientation.of(volume), Orientation.of(other)
    assert theirs.spacing_mm[2] == pytest.approx(6)
    np.testing.assert_array_equal(ours.apply(volume.array), theirs.apply(other.array))
    np.testing.assert_array_equal(theirs.undo(theirs.apply(other.array)), other.array)


@pytest.mark.parametrize("spacing", [[0.7, 0.7], [2.0, 1.7], [1.0, 1.0, 2.5]])
def test_a_label_comes_back_from_the_networks_grid_unmoved(spacing):
    label = blob(0)[1]
    grid = NetworkGrid.of(Volume(label, oblique()), spacing)
    extent = np.multiply(grid.orientation.shape, grid.orientation.spacing_mm)
    np.testing.assert_allclose((extent / grid.shape)[: len(spacing)], spacing, rtol=0.05)
    there = torch.from_numpy(grid.label(label.astype(np.int16))).long()
    back = grid.mask(torch.nn.functional.one_hot(there).permute(3, 0, 1, 2).float())
    assert min(dice(back == value, label == value) for value in (1, 2)) > 0.9


def test_a_spacing_in_the_wrong_unit_is_refused():
    with pytest.raises(MedisentError, match="spacing and units"):
        NetworkGrid.of(Volume(ramp(), oblique((1e4, 1e4, 1e5))), [1.5, 1.5])


def test_normalisations():
    values = np.arange(-500.0, 501)
    scaled = normalise(values, DataSettings(percentiles=(10, 90)))
    np.testing.assert_allclose(scaled[[0, 100, 500, 1000]], [0, 0, 0.5, 1])
    np.testing.assert_allclose(
        normalise(7 * values + 3, DataSettings(percentiles=(10, 90))), scaled, atol=1e-6
    )
    windowed = normalise(values, DataSettings(normalisation="window", window=(0, 100)))
    np.testing.assert_allclose(windowed[[0, 525, 700]], [0, 0.25, 1])
    scored = normalise(values + 9, DataSettings(normalisation="zscore"))
    assert (scored.mean(), scored.std()) == pytest.approx((0, 1), abs=1e-5)


def test_clean_up_keeps_touching_classes_together():
    mask = np.array([[[1, 2, 2, 0, 1, 1, 0, 0]]])
    assert largest_component(mask).tolist() == [[[1, 2, 2, 0, 0, 0, 0, 0]]]


def test_the_phantom_beats_and_vendors_change_its_look_but_not_its_anatomy():
    def millilitres(label, value):
        return (label.array == value).sum() * np.prod(label.spacing_mm) / 1000

    (image, relaxed), (_, contracted) = cine_phantom(1, "A", 0), cine_phantom(1, "A", 1)
    assert 0.3 < 1 - millilitres(contracted, 3) / millilitres(relaxed, 3) < 0.7
    assert millilitres(contracted, 2) == pytest.approx(millilitres(relaxed, 2), rel=0.05)
    assert image.array[relaxed.array == 3].mean() > 2 * image.array[relaxed.array == 2].mean()
    others = [cine_phantom(1, vendor, 0) for vendor in VENDORS]
    assert len({other.array.shape for other, _ in others}) == 4
    for _, label in others:
        assert millilitres(label, 3) == pytest.approx(millilitres(relaxed, 3), rel=0.05)


def test_a_mask_made_in_slabs_is_the_same(monkeypatch):
    scan = Volume(np.zeros((23, 17, 9)), oblique((1.1, 1.3, 2.0)))
    grid = NetworkGrid.of(scan, (1.7, 1.0, 3.0))
    probabilities = torch.rand(3, *grid.shape, generator=torch.Generator().manual_seed(0))
    probabilities[0, :3] = 9
    probabilities /= probabilities.sum(0)
    whole = np.stack([grid.values(channel) for channel in probabilities]).argmax(0)
    monkeypatch.setattr("medisent.data.grid.SLAB_VOXELS", 400)
    np.testing.assert_array_equal(grid.mask(probabilities), whole)
