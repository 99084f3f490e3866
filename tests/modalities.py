"""Phantoms in two modalities, with known truth."""

import nibabel as nib
import numpy as np

from medisent import Volume
from tests.helpers import TINY, blob, oblique, save, write_rows

SMALL = {"model.content_channels": 8, "model.decoder_width": 16, "model.blocks": [1, 1]}
MUNIT = TINY | SMALL | {"model.critic_widths": [16, 16]}
REGISTRATION = {key: value for key, value in MUNIT.items() if key != "model.widths"} | {
    "model.matcher_width": 16,
    "model.levels": 2,
    "model.warp_voxels": 2,
    "model.start": "headers",  # or the start would hide what the network does
    "data.patch_size": 32,
}
#: The brightness of the background, the ring and the disc in modality `b`. In `a` they rise.
SHADES = (0.5, 0.1, 1.0)


def shaded_blob(seed):
    label = blob(seed)[1]
    noise = np.random.default_rng(seed).normal(0, 0.01, label.shape)
    return (np.choose(label, SHADES) + noise).astype(np.float32), label


def write_two_modalities(folder):
    """Subjects of `a`, and others of `b`, whose training rows name label files that are absent."""
    rows = []
    for seed, split in enumerate(["train"] * 8 + ["test"] * 4):
        modality, affine = "ab"[seed % 2], oblique((1.5, 1.5, 6.0), seed)
        image, label = (shaded_blob if modality == "b" else blob)(seed)
        path = folder / f"s{seed}_gt.nii.gz"
        rows.append(
            {
                "subject": f"s{seed}",
                "image": save(folder / f"s{seed}.nii.gz", image, affine),
                "label": path if (modality, split) == ("b", "train") else save(path, label, affine),
                "classes": "myo=1 lv=2",
                "modality": modality,
                "split": split,
            }
        )
    return write_rows(folder / "manifest.csv", rows)


def centred(shape, spacing, turn):
    """An oblique grid about the origin."""
    affine = oblique(spacing, turn)
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return affine


def points(shape, affine):
    return nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def marble(places, seed):
    """A tissue of soft-edged lumps, from 0 to 1, as a function of the place in mm."""
    random = np.random.default_rng(seed)
    waves = np.sin(places @ random.normal(0, 0.2, (3, 24)) + random.uniform(0, 7, 24)).sum(-1)
    return (0.5 + 0.5 * np.tanh(waves / 3)).astype(np.float32)


def true_warp(places, seed):
    """A smooth displacement in mm, of up to 3 along each axis."""
    random = np.random.default_rng(seed + 1000)
    return 3 * np.sin(places @ random.normal(0, 0.03, (3, 3)) + random.uniform(0, 7, 3))


def inverted_pair(seed, shape=(32, 32, 16), spacing=(1.5, 1.5, 3.5), in_plane=False):
    """Return a moving scan, a fixed one of inverted contrast, and the true displacement."""
    affine = centred(shape, spacing, seed)
    places = points(shape, affine)
    truth, normal = true_warp(places, seed), affine[:3, 2] / spacing[2]
    truth -= in_plane * (truth @ normal)[..., None] * normal
    moving, fixed = 100 * marble(places, seed), 900 * (1 - marble(places + truth, seed))
    return Volume(moving, affine), Volume(fixed, affine), truth


def write_pairs(folder, **options):
    rows = []
    for seed, split in enumerate(["train"] * 4 + ["test"] * 2):
        moving, fixed, _ = inverted_pair(seed, **options)
        for name, scan, label in (
            ("a", moving, moving.array > 70),
            ("b", fixed, fixed.array < 270),
        ):
            stem = folder / f"s{seed}_{name}"
            rows.append(
                {
                    "subject": f"s{seed}",
                    "image": scan.save(f"{stem}.nii.gz"),
                    "label": Volume(label, scan.affine).save(f"{stem}_gt.nii.gz"),
                    "classes": "lump=1",
                    "modality": name,
                    "split": split,
                }
            )
    return write_rows(folder / "manifest.csv", rows)
