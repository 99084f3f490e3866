"""The public networks, losses, transforms and metrics, and other libraries' objects."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
import torchio
from monai.data import MetaTensor
from monai.networks.nets import SegResNet
from monai.transforms import CenterSpatialCrop, Compose, LoadImage, Orientation, Spacing
from torch.testing import assert_close

import medisent
from medisent import MedisentError, Volume, losses, metrics, networks, transforms
from medisent.data.manifests.manifest import read_manifest
from tests.helpers import TINY, assert_same_in_world, blob, oblique, provenance, reorder, save


@pytest.mark.parametrize("size", [(37, 42), (18, 21, 16)])
@pytest.mark.parametrize("name", ["SDNet", "DGNet", "VMFNet", "MUNIT", "PseudoHealthy"])
def test_a_network_segments_takes_apart_and_renders_at_any_size(name, size):
    network = getattr(networks, name)(spatial_dims=len(size), in_channels=1, out_channels=3).eval()
    image = torch.rand(2, 1, *size)
    assert network(image).shape == (2, 3, *size)
    content, style, rebuilt = network.decompose(image)
    assert_close(network.render(content, style)[:, :, *map(slice, size)], rebuilt)
    assert rebuilt.shape == image.shape
    rebuilt.square().mean().backward()
    assert sum(weight.grad is not None for weight in network.parameters()) > 10


@pytest.mark.parametrize(("name", "outputs"), [("SDNet", 7), ("DGNet", 7), ("VMFNet", 16)])
def test_any_network_can_be_the_encoder(name, outputs):
    encoder = SegResNet(2, in_channels=1, out_channels=outputs)
    network = getattr(networks, name)(2, 1, 3, encoder=encoder)
    image = torch.rand(2, 1, 37, 21)
    network(image).square().mean().backward()
    assert all(weight.grad.any() for weight in encoder.convInit.parameters())
    assert network.decompose(image).reconstruction.shape == image.shape


def test_the_plain_networks():
    assert networks.UNet(3, 2, 5)(torch.rand(1, 2, 20, 33, 17)).shape == (1, 5, 20, 33, 17)
    still = networks.RegistrationNetwork(2)(torch.rand(1, 1, 40, 35).expand(-1, 2, -1, -1))
    assert_close(still, torch.zeros(1, 2, 40, 35), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="in_channels=1"):
        networks.MUNIT(2, 3, 4)


@pytest.mark.parametrize("name", ["distance_correlation", "hsic"])
def test_descending_a_measure_of_dependence_lowers_it(name):
    torch.manual_seed(0)
    content, loss = torch.randn(24, 2, 3), getattr(losses, name)
    style = (content[:, 0] ** 2).requires_grad_()
    before, optimizer = loss(content, style).item(), torch.optim.Adam([style], 0.1)
    for _ in range(40):
        optimizer.zero_grad()
        loss(content, style).backward()
        optimizer.step()
    assert loss(content, style).item() < 0.8 * before


def test_the_distance_correlation_loss_is_the_metric_and_survives_equal_samples():
    a, b = torch.randn(2, 30, 4, generator=torch.Generator().manual_seed(0))
    b = b + a.abs()
    assert losses.distance_correlation(a, b).item() == pytest.approx(
        metrics.distance_correlation(a, b), abs=1e-4
    )
    constant = torch.ones(30, 4, requires_grad=True)
    losses.distance_correlation(a, constant).backward()
    assert constant.grad.isfinite().all()


@pytest.mark.parametrize(
    ("metric", "score"),
    [("HSICMetric", "hsic"), ("MIGMetric", "mig"), ("SAPMetric", "sap")],
)
def test_a_monai_metric_scores_its_batches_together(metric, score):
    torch.manual_seed(0)
    factors = torch.randint(4, (120, 2))
    codes, metric = factors + torch.randn(120, 2) / 3, getattr(metrics, metric)()
    for _ in range(2):
        metric.reset()
        for batch in zip(codes.split(50), factors.split(50), strict=True):
            metric(*batch)
        assert float(metric.aggregate()) == pytest.approx(getattr(metrics, score)(codes, factors))


def test_the_distance_correlation_metric_is_0_for_independent_codes_and_1_for_a_copy():
    content, style = torch.randn(2, 64, 200, generator=torch.Generator().manual_seed(0))
    for other, expected in ((style[:, :8], 0), (3 * content, 1)):
        (metric := metrics.DistanceCorrelationMetric())(content, other)
        assert float(metric.aggregate()) == pytest.approx(expected, abs=0.05)


def test_compose_inverse_takes_a_mask_back_to_the_scans_own_grid(model, files):
    steps = [
        Orientation("LPS", labels=None),
        Spacing((1.0, 1.1, 6.0)),
        CenterSpatialCrop((34, 34, 9)),
    ]
    compose = Compose([LoadImage(ensure_channel_first=True), *steps])
    prepared = compose(files[0])
    for _ in range(2):
        back = compose.inverse(model.segment(prepared).to_meta_tensor())
        np.testing.assert_allclose(back.affine, oblique(), atol=1e-3)
        assert back.unique().tolist() == [0, 1, 2]
        assert (back[0].numpy() == blob(0)[1]).mean() > 0.95


@pytest.fixture
def files(tmp_path):
    """The label is stored with other axes than its scan."""
    (image, label), affine = blob(0), oblique()
    turned = reorder(label, affine, (2, 0, 1), (1, -1, 1))
    return save(tmp_path / "a.nii", image, affine), save(tmp_path / "a_gt.nii", *turned)


def style_transforms():
    references = 400 * torch.rand(30, 1, 20, 20, 3, generator=torch.Generator().manual_seed(0))
    plain = transforms.RandStyled, transforms.RandGINd, transforms.RandIntensityCurved
    others = transforms.RandFourierStyled, transforms.RandDCTStyled
    return [kind("image", 1) for kind in plain] + [kind("image", references, 1) for kind in others]


@pytest.mark.parametrize("augment", style_transforms(), ids=lambda item: type(item).__name__)
def test_transforms_work_in_both_libraries_compose(files, augment):
    (image, label), load = blob(0), transforms.LoadScand("image", "label")
    compose, item = Compose([load, augment]), dict(zip(("image", "label"), files, strict=True))
    first, again, other = (compose.set_random_state(seed)(item) for seed in (1, 1, 2))
    assert first["image"].equal(again["image"])
    assert not first["image"].equal(other["image"])
    np.testing.assert_allclose(first["image"].affine, oblique(), atol=1e-4)
    subject = torchio.Subject(image=torchio.ScalarImage(files[0]), label=torchio.LabelMap(files[1]))
    result = torchio.Compose([load, augment, torchio.Flip(0), torchio.Flip(0)])(subject)
    for changed, marks in [
        (first["image"], first["label"]),
        (result.image.data, result.label.data),
    ]:
        np.testing.assert_array_equal(marks[0], label)
        assert changed.isfinite().all()
        assert np.abs(changed[0].numpy() - image).mean() > 0.01
    flat = {"image": image[None, ..., 0]}
    assert augment(flat)["image"].shape == flat["image"].shape


READERS = {
    "nibabel": nib.load,
    "torchio": torchio.ScalarImage,
    "meta_tensor": LoadImage(),
    "channel_first": LoadImage(ensure_channel_first=True),
}


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("reader", READERS)
def test_another_librarys_image_gives_the_mask_of_its_file(model, tmp_path, reader, frames):
    array = np.stack([blob(n)[0] for n in range(frames)], -1).squeeze()
    path = save(tmp_path / "a.nii.gz", array, oblique((1.5, 1.5, 6.0)))
    wanted, found = model.segment(path), model.segment(READERS[reader](path))
    assert wanted.array.any()
    assert_same_in_world(found, wanted.array, wanted.affine)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, ">f4", np.int64])
@pytest.mark.parametrize("kind", ["nibabel", "torchio", "meta_tensor"])
def test_a_volume_goes_there_and_back(kind, dtype):
    volume = Volume(np.arange(120).reshape(3, 4, 5, 2).astype(dtype), oblique())
    assert_same_in_world(
        medisent.as_volume(getattr(volume, f"to_{kind}")()), volume.array, volume.affine
    )


def test_images_with_no_voxel_size_are_refused(model):
    voxels = torch.rand(1, 9, 9, 3)
    bare = (
        MetaTensor(voxels),
        torchio.ScalarImage(tensor=voxels),
        nib.Nifti1Image(voxels[0].numpy(), None),
    )
    for image in (voxels, *bare):
        with pytest.raises(MedisentError, match="no voxel size"):
            model.segment(image)


def test_a_data_frame_is_a_manifest(blobs, tmp_path, model):
    frame = pd.read_csv(blobs)
    runs = [
        medisent.train("unet", m, tmp_path / str(n), None, TINY)
        for n, m in enumerate([blobs, frame])
    ]
    assert provenance(runs[0])["weights_sha256"] == provenance(runs[1])["weights_sha256"]
    assert medisent.evaluate(frame, model).scores.equals(medisent.evaluate(blobs, model).scores)
    odd = frame.assign(subject=np.arange(8.0), frame=[0, *[None] * 7], age=1.25).set_index(
        "subject"
    )
    odd.loc[1, "label"] = np.nan
    first, second, *_ = read_manifest(odd.rename(columns=str.title))
    assert (first.subject, first.frame, first.attributes) == ("0", 0, {"age": "1.25"})
    assert (second.label, second.frame) == (None, None)
    with pytest.raises(MedisentError, match="the DataFrame: no column is called 'image'"):
        read_manifest(frame.drop(columns="image"))
