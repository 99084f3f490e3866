from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from scipy import ndimage

import medisent
from medisent import MedisentError, Volume
from medisent.apps.pseudo_healthy import realism
from medisent.apps.pseudo_healthy.inpainting_baselines import biharmonic_fill
from medisent.apps.pseudo_healthy.symmetry import find_reflection
from medisent.io.resample import resample
from medisent.losses.adversarial import gradient_penalty
from medisent.metrics.similarity import slice_ssim
from tests.apps.pseudo_healthy.test_mass_effect import pushed_head
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401
from tests.helpers import TINY, oblique, provenance, read_rows, reorder, seeds, write_rows

AFFINE = np.diag([2.0, 2.0, 5.0, 1.0])
SEGMENTOR = TINY | {"data.patch_size": 32, "data.rotation_degrees": 15, "data.validation": 0}
SMALL = SEGMENTOR | {
    "model.generator_widths": [16, 16],
    "model.reconstructor_widths": [16],
    "model.critic_widths": [8, 8],
    "model.diseased": 1,
}
LEARNT = SMALL | {"training.steps": 300, "training.learning_rate": 0.01}


def head(seed, depth=8):
    """Return a symmetric, textured head with a lesion on one side, without it, and its mask."""
    random = np.random.default_rng(seed)
    x, y, z = np.indices((40, 44, depth))
    folds = ndimage.gaussian_filter(random.normal(0, 1, x.shape), (1, 1, 0))
    radius = np.hypot((x - 19.5) / 17, (y - 21.5) / 20)
    healthy = np.select([radius < 0.9, radius < 1], [90 + 35 * (folds + folds[::-1]), 250])
    place = 19.5 + random.choice((-9, 9)), random.uniform(17, 26)
    lesion = (np.hypot(x - place[0], y - place[1]) < random.uniform(3.5, 5)) & (abs(z - 1) < 2)
    return np.where(lesion, 190, healthy).astype(np.uint8), healthy, lesion


def write_heads(folder, change=lambda seed, lesion: lesion):
    rows = []
    for seed, split in enumerate(["train"] * 6 + ["test"] * 2):
        image, _, lesion = head(seed)
        rows.append(
            {
                "subject": f"s{seed}",
                "image": Volume(image, AFFINE).save(folder / f"s{seed}.nii.gz"),
                "label": Volume(change(seed, lesion), AFFINE).save(folder / f"s{seed}_gt.nii.gz"),
                "classes": "lesion=1",
                "split": split,
            }
        )
    return write_rows(folder / "manifest.csv", rows)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_heads(tmp_path_factory.mktemp("heads"))


@pytest.fixture(scope="module")
def paired(manifest):
    return medisent.train("pseudo_healthy", manifest, manifest.with_name("run"), overrides=LEARNT)


@pytest.fixture(scope="module")
def healer(paired):
    return medisent.load(paired, "cpu")


def test_the_lesion_gives_way_to_the_tissue_that_was_there(healer):
    image, truth, lesion = head(20)
    result = healer.pseudo_healthy(Volume(image, AFFINE))
    assert np.abs(result.image.array - truth)[lesion].mean() < 12
    assert np.corrcoef(result.image.array[lesion], truth[lesion])[0, 1] > 0.7
    assert np.array_equal(result.undeformed.array[~result.region], image[~result.region])
    assert np.abs(result.displacement_mm).max() < 1, "this lesion has pushed nothing"
    assert result.lesion_ml == pytest.approx([0.02 * lesion.sum()], rel=0.15)
    assert not result.region[..., 4:].any()
    assert np.array_equal(result.lesion.array, healer.segment(Volume(image, AFFINE)).array)
    np.testing.assert_allclose(result.image.array + result.difference.array, image, atol=1e-3)


def test_the_healthy_scan_is_the_scan_at_the_displaced_places(healer):
    image, _, lesion, _ = pushed_head(0, size=40, radius=5)
    scan = Volume(np.where(lesion, 190, image), oblique((2, 2, 5)))
    result = healer.pseudo_healthy(scan)
    moved = np.linalg.norm(result.displacement_mm, axis=-1) > 1
    again = resample(scan, scan.array.shape, scan.affine, result.displacement_mm)
    chosen = moved & ~ndimage.binary_dilation(result.region)
    assert chosen.sum() > 100
    errors = (np.abs(result.image.array - each)[chosen].mean() for each in (again, scan.array))
    assert next(errors) < 0.4 * next(errors)


def test_without_the_other_side_it_cannot_know_the_tissue(healer, monkeypatch):
    image, truth, lesion = head(20)
    blind = healer.settings._replace(model=healer.options.model_copy(update={"mirrored": False}))
    monkeypatch.setattr(healer, "settings", blind)
    made = healer.pseudo_healthy(Volume(image, AFFINE)).image.array
    assert np.corrcoef(made[lesion], truth[lesion])[0, 1] < 0.5


@pytest.mark.parametrize("refills", [0, 2])
def test_faint_disease_that_shows_only_without_the_tumour_is_filled_too(
    paired, monkeypatch, refills
):
    x, y, _ = np.indices((40, 44, 8))
    core, tail = np.hypot(x - 10, y - 15) < 3, (abs(x - 10) < 3) & (y > 15) & (y < 32)
    image = np.select([core, tail], [230, 170], head(20)[1])

    def brightest(scan, _):
        brain = torch.from_numpy(np.hypot((x - 19.5) / 17, (y - 21.5) / 20) < 0.8)
        found = (scan * brain > max(0.95 * (scan * brain).max(), 0.6)).float()
        return torch.cat([1 - found, found], 1)

    model = medisent.load(paired, "cpu", overrides={"model.refills": refills})
    monkeypatch.setattr(model, "inferer", brightest)
    result = model.pseudo_healthy(Volume(image, AFFINE))
    assert np.array_equal(result.lesion.array > 0, core)
    assert (np.abs(result.undeformed.array - 90)[tail & (y > 22)].mean() < 25) == bool(refills)


def test_a_gated_generator_cannot_hide_the_lesion(healer):
    image, hints, gate = (
        torch.rand(1, 1, 16, 16),
        torch.rand(1, 2, 16, 16),
        torch.zeros(1, 1, 16, 16),
    )
    gate[..., 4:9, 4:9] = 1
    first, second = (
        healer.network.heal(given, gate, hints, 1 - gate) for given in (image, image + gate)
    )
    torch.testing.assert_close(first, second)


def test_units_axes_and_frames_do_not_matter(healer):
    image, affine, turn = head(21)[0], oblique((2, 2, 5)), ((2, 0, 1), (-1, 1, -1))
    plain = healer.pseudo_healthy(Volume(image, affine)).image.array
    array, turned = reorder(7.0 * image - 300, affine, *turn)
    found = healer.pseudo_healthy(Volume(np.stack([array] * 2, -1), turned)).image.array
    np.testing.assert_allclose(found[..., 1], reorder(7 * plain - 300, affine, *turn)[0], atol=1)


def test_a_painted_lesion_is_found_again(healer):
    _, truth, lesion = head(22)
    painted = healer.paint(Volume(truth, AFFINE), Volume(255 * lesion, AFFINE))
    assert painted.synthetic
    assert painted.array[lesion].mean() > 150
    assert np.abs(painted.array - truth)[..., 4:].max() < 1e-3
    assert healer.segment(painted).array[lesion].mean() > 0.7
    with pytest.raises(MedisentError, match="not the image's grid"):
        healer.paint(Volume(truth, AFFINE), Volume(lesion[1:], AFFINE))


def test_the_commands(paired, run, manifest, cli, tmp_path):
    scan, command = manifest.with_name("s6.nii.gz"), ("--model", paired, "-o")
    assert cli("pseudo-healthy", scan, *command, tmp_path)[0] == 0
    healthy, mask, difference = (
        tmp_path / f"s6_{n}.nii.gz" for n in ("healthy", "lesion", "difference")
    )
    assert cli("paint-lesion", healthy, mask, *command, tmp_path / "again.nii.gz")[0] == 0
    for path in (healthy, difference, tmp_path / "again.nii.gz"):
        assert nib.load(path).header["descrip"].item().startswith(b"SYNTHETIC")
    assert medisent.read_volume(mask).classes == {"lesion": 1}
    (row,) = read_rows(tmp_path / "lesions.csv")
    assert float(row["lesion_ml"]) == pytest.approx(0.02 * medisent.read_volume(mask).array.sum())
    assert "data:image/png" in (tmp_path / "report.html").read_text()
    for words, given_ in [
        ("exists already", ("pseudo-healthy", scan, *command, tmp_path)),
        ("one of the inputs", ("paint-lesion", healthy, mask, *command, healthy, "--overwrite")),
        ("sdnet run cannot remove", ("pseudo-healthy", scan, "--model", run, "-o", tmp_path)),
        ("trained apart", ("evaluate", manifest, *command, tmp_path / "e", "--judge", paired)),
        ("must segment lesion", ("evaluate", manifest, *command, tmp_path / "e", "--judge", run)),
    ]:
        code, text = cli(*given_)
        assert (code, words in text) == (2, True)


def test_evaluate_tells_it_from_a_copy_and_from_a_flat_fill(
    paired, manifest, tmp_path, monkeypatch
):
    monkeypatch.setattr(realism, "STEPS", 60)
    settings = SEGMENTOR | {"training.steps": 150, "training.learning_rate": 0.01}
    judge = medisent.train("unet", manifest, tmp_path / "judge", overrides=settings)
    options = {"bundle_root": paired, "manifest": manifest, "output_dir": tmp_path, "judge": judge}
    bundle_run(paired / "configs/evaluate.json", **{k: str(v) for k, v in options.items()})
    rows = {row.pop("image"): row for row in read_rows(tmp_path / "synthesis.csv")}
    ours, copy, flat = (
        {k: float(v or "nan") for k, v in rows[name].items()}
        for name in ("pseudo-healthy", "copy", "mean fill")
    )
    assert (copy["healthiness"], copy["identity"]) == (0, 1)
    assert min(ours["healthiness"], ours["identity"], flat["healthiness"]) > 0.85
    assert ours["texture_error"] < 0.3 * flat["texture_error"]
    assert ours["told_from_tissue"] < 0.8 < flat["told_from_tissue"]
    assert ours["deformation_correction"] > copy["deformation_correction"]
    (leakage,) = read_rows(tmp_path / "leakage.csv")
    assert abs(float(leakage["without_mask"])) < 0.1 < 0.6 < float(leakage["with_mask"])


def test_the_leakage_shows_a_reconstructor_that_needs_no_mask(healer, manifest, monkeypatch):
    monkeypatch.setattr(realism, "STEPS", 1)
    monkeypatch.setattr(healer.network, "render", lambda healthy, _: healthy.clamp(min=0.75))
    result = medisent.evaluate(manifest, healer)
    assert result.leakage["without_mask"] > 0.8
    assert result.synthesis["healthiness"].isna().all()


def test_unpaired_training_never_sees_a_scan_with_its_own_mask(manifest, tmp_path):
    """The odd subjects' masks can move within their slices, and no weight changes."""
    moved = write_heads(tmp_path, lambda seed, lesion: lesion[::-1] if seed % 2 else lesion)
    hashes = [
        provenance(
            medisent.train(
                "pseudo_healthy", source, tmp_path / "run", overrides=SMALL | more, overwrite=True
            )
        )["weights_sha256"]
        for more in ({"model.paired": False}, {})
        for source in (manifest, moved)
    ]
    assert (hashes[0] == hashes[1], hashes[2] == hashes[3]) == (True, False)


def test_unpaired_training_finds_the_lesion(manifest, tmp_path):
    settings = LEARNT | {"model.paired": False, "data.patch_size": 40, "training.steps": 200}
    model = medisent.load(medisent.train("pseudo_healthy", manifest, tmp_path, overrides=settings))
    image, _, lesion = head(23)
    found = model.segment(Volume(image, AFFINE)).array > 0
    assert 2 * (found & lesion).sum() / (found.sum() + lesion.sum()) > 0.6


def test_the_healthy_pool_is_slices_or_subjects(tmp_path):
    everywhere = write_heads(tmp_path, lambda _, lesion: lesion.any(2, keepdims=True).repeat(8, 2))
    with pytest.raises(MedisentError, match="No slice is known to be healthy"):
        medisent.train("pseudo_healthy", everywhere, tmp_path / "a", overrides=SMALL)
    well = {"subject": "h", "image": Volume(head(9)[1], AFFINE).save(tmp_path / "h.nii")}
    rows = [*read_rows(everywhere), well | {"healthy": "Yes"}]
    settings = SMALL | {"model.gated": False, "model.adversary": "wgan_gp", "model.critic_steps": 2}
    run = medisent.train(
        "pseudo_healthy", write_rows(everywhere, rows), tmp_path / "a", None, settings
    )
    scan = medisent.read_volume(well["image"])
    assert medisent.load(run).pseudo_healthy(replace(scan)).image.array.shape == scan.array.shape
    rows[0]["healthy"] = "1"
    with pytest.raises(MedisentError, match="marked `healthy`, but"):
        medisent.train("pseudo_healthy", write_rows(everywhere, rows), tmp_path / "b", None, SMALL)


@given(seeds)
def test_the_midline_is_found_at_any_angle_and_place(seed):
    degrees = np.random.default_rng(seed).uniform(0, 180)
    image = np.pad(head(seed % 50, 2)[1], ((10, 14), (12, 8), (0, 0)))
    image = ndimage.shift(ndimage.rotate(image, degrees, reshape=False), (2, -3, 0))
    reflection, across = find_reflection(image), np.cos(np.radians([degrees, degrees - 90]))
    np.testing.assert_allclose(reflection.matrix @ across, -across, atol=0.1)
    assert np.corrcoef(reflection.apply(image).ravel(), image.ravel())[0, 1] > 0.97


def test_ssim_agrees_with_its_definition():
    a, b = np.random.default_rng(0).uniform(0, 255, (2, 9, 8, 1))
    b, values = (a + b) / 2, []
    for x, y in np.ndindex(3, 2):
        p, q = (image[x : x + 7, y : y + 7].ravel() for image in (a, b))
        (pp, pq), (_, qq) = np.cov(p, q)
        brightness = (2 * p.mean() * q.mean() + 2.55**2) / (p.mean() ** 2 + q.mean() ** 2 + 2.55**2)
        values.append(brightness * (2 * pq + 7.65**2) / (pp + qq + 7.65**2))
    assert slice_ssim(a, b, 255) == pytest.approx([np.mean(values)])


def test_a_thin_plate_continues_a_cubic():
    x, y, _ = np.indices((20, 24, 2))
    image, hole = 0.01 * x**3 + 0.1 * x * y + y, np.hypot(x - 9, y - 13) < 4
    np.testing.assert_allclose(biharmonic_fill(np.where(hole, 999, image), hole), image, atol=1e-2)


def test_the_gradient_penalty_of_a_linear_critic():
    real, fake = torch.rand(2, 3, 1, 4, 4)
    assert gradient_penalty(lambda x: 0.75 * x.sum((1, 2, 3)), real, fake) == pytest.approx(4)


@pytest.mark.parametrize("paired", [True, False])
def test_3d_networks_train_and_heal_in_mixed_precision(manifest, tmp_path, paired):
    settings = SMALL | {
        "model.spatial_dims": 3,
        "model.paired": paired,
        "data.patch_size": [16, 16, 8],
        "training.precision": "bfloat16",
        "training.steps": 2,
    }
    well = {"subject": "h", "image": Volume(head(9)[1], AFFINE).save(tmp_path / "h.nii")}
    rows = write_rows(tmp_path / "m.csv", [*read_rows(manifest), well | {"healthy": "1"}])
    model = medisent.load(medisent.train("pseudo_healthy", rows, tmp_path / "r", None, settings))
    image = head(24)[0]
    result = model.pseudo_healthy(Volume(image, AFFINE))
    assert np.array_equal(result.undeformed.array[~result.region], image[~result.region])
    assert np.isfinite(model.paint(result.image, result.lesion).array).all()
