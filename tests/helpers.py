"""Small scans with known truth."""

import csv
import json

import nibabel as nib
import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

TINY = {
    "model.widths": [8, 16],
    "data.patch_size": 24,
    "data.artefacts": {},
    "training.batch_size": 4,
    "training.validations": 2,
    "training.steps": 4,
}
TRAINED = TINY | {"training.steps": 300, "training.learning_rate": 0.01, "training.keep": "last"}
seeds = st.integers(0, 2**16)


def oblique(spacing=(1.25, 1.5, 6.0), seed=0):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=seed).as_matrix() * spacing
    affine[:3, 3] = np.random.default_rng(seed).uniform(-90, 90, 3)
    return affine


def ramp(shape=(6, 5, 4)):
    """Every voxel has a value of its own."""
    return np.arange(1, np.prod(shape) + 1, dtype=np.int16).reshape(shape)


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, oblique() if affine is None else affine), path)
    return path


def reorder(array, affine, order, flips):
    """Store the same scan with its axes swapped and flipped, using nibabel."""
    turned = nib.Nifti1Image(array, affine).as_reoriented(np.array([order, flips]).T)
    return np.asarray(turned.dataobj), turned.affine


def assert_same_in_world(volume, array, affine):
    """Each voxel of `array` is found in `volume`, at the same point in the patient."""
    assert volume.array.size == array.size
    indices = np.indices(array.shape[:3]).reshape(3, -1)
    found = nib.affines.apply_affine(np.linalg.solve(volume.affine, affine), indices.T).T
    np.testing.assert_allclose(found, found.round(), atol=0.02)
    assert found.min() > -0.5
    np.testing.assert_allclose(
        volume.array[tuple(found.round().astype(int))], array[tuple(indices)]
    )


def blob(seed, shape=(32, 28, 4), radius=5.0):
    """A bright disc (value 2) in a grey ring (value 1), beside a dim band, on every slice."""
    random = np.random.default_rng(seed)
    x, y, _ = np.indices(shape)
    distance = np.hypot(x - random.uniform(13, 19), y - random.uniform(12, 16))
    label = (distance < radius + 4).astype(np.uint8) + (distance < radius)
    image = np.choose(label, (0.1, 0.5, 1.0)) + 0.15 * (x < 4) + random.normal(0, 0.02, shape)
    return (400 * np.abs(image) ** random.uniform(0.7, 1.4)).astype(np.int16), label


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list({key: 0 for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path):
    with path.open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def write_blobs(folder, splits=("train",) * 4 + ("val",) + ("test",) * 3):
    rows = []
    for seed, split in enumerate(splits):
        affine = oblique((1.5, 1.5, 6.0), seed)
        image, label = blob(seed)
        rows.append(
            {
                "subject": f"s{seed}",
                "image": save(folder / f"s{seed}.nii.gz", image, affine),
                "label": save(folder / f"s{seed}_gt.nii.gz", label, affine),
                "classes": "myo=1 lv=2",
                "domain": "ab"[seed % 2],
                "split": split,
            }
        )
    return write_rows(folder / "manifest.csv", rows)


def provenance(run):
    return json.loads((run / "provenance.json").read_text())
