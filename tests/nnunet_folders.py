"""Small data sets in nnU-Net's raw layout."""

import json

import numpy as np

from tests.helpers import blob, oblique, save

REGIONS = {
    "labels": {"background": 0, "whole organ": [1, 2, 3], "masses": [2, 3], "tumour": 2},
    "regions_class_order": [1, 3, 2],
}


def write_dataset(folder, *, channels=("T2",), regions=False, names=None, tests=2):
    """Return the folder. With two channels, only the second one shows the inner class."""
    names = names or [f"case_{number:03d}" for number in range(6 + tests)]
    for seed, name in enumerate(names):
        image, label = blob(seed)
        ending, affine = "Tr" if seed < len(names) - tests else "Ts", oblique((1.5, 1.5, 6), seed)
        images = [image] if len(channels) == 1 else [image.clip(max=150), image * (label > 1) + 9]
        if regions:
            shell = (label == 2) & (blob(seed, radius=3)[1] < 2)
            images[0], label = np.where(shell, 60, images[0]), np.where(shell, 3, label)
        for number, array in enumerate(images):
            path = folder / f"images{ending}/{name}_{number:04d}.nii.gz"
            save(path, array.astype(np.int16), affine)
        label = label.astype(np.uint8)
        label[:, 9:11] = 4 if regions else 3
        save(folder / f"labels{ending}/{name}.nii.gz", label, affine)
    about = REGIONS if regions else {"labels": {"background": 0, "wall": 1, "core": 2}}
    content = about | {
        "labels": about["labels"] | {"ignore": 4 if regions else 3},
        "channel_names": dict(enumerate(channels)),
        "numTraining": len(names) - tests,
        "file_ending": ".nii.gz",
    }
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder
