"""The tiny runs in `tests/stored/<release>/`: their data, their settings and their outputs.

To pin a release, run `python -m tests.bundle.released FOLDER [BUNDLE...]` with its code installed.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import medisent
from medisent import Volume
from medisent.apps.representation.phantoms import beating_heart, write_beating_phantom
from tests.helpers import TINY, blob, oblique, write_blobs
from tests.modalities import MUNIT, REGISTRATION, inverted_pair, write_pairs, write_two_modalities

SHORT = {"training.steps": 40, "training.learning_rate": 0.01, "training.validations": 1}
VIEWS = TINY | {"model.widths": [4, 8], "data.patch_size": 16}
THIN_TRANSLATOR = {"model.decoder_width": 8, "model.critic_widths": [4, 4]}
PSEUDO_HEALTHY = {
    "model.generator_widths": [8, 8],
    "model.reconstructor_widths": [8],
    "model.critic_widths": [4, 4],
}
OWN_PARTS = {key: value for key, value in TINY.items() if key != "model.widths"} | {
    "model.network": {
        "_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]
    },
    "training.loss": {"_target_": "DiceFocalLoss", "gamma": 2},
    "data.transforms": [
        {"_target_": "NormalizeIntensityd", "keys": "image"},
        {"_target_": "RandGibbsNoised", "keys": "image"},
    ],
}  # fmt: skip
ONLY_LV = {"_target_": "LabelFilterd", "keys": "pred", "applied_labels": [2]}


def write_blobs_and_healthy(folder):
    manifest = write_blobs(folder)
    Volume(blob(0, radius=-9)[0], oblique((1.5, 1.5, 6.0))).save(folder / "healthy.nii.gz")
    header, *rows = manifest.read_text().splitlines()
    lines = [f"{header},healthy", *(f"{row}," for row in rows), "h,healthy.nii.gz,,,a,train,yes"]
    manifest.write_text("\n".join(lines))
    return manifest


#: For each bundle: what writes its manifest, and its settings.
RUNS = {
    "unet": (write_blobs, TINY),
    "sdnet": (write_blobs, TINY | {"model.adversary": True, "model.critic_widths": [4, 4],
        "model.factors": 1, "data.labelled": 3}),
    "dgnet": (write_blobs, TINY),
    "vmfnet": (write_blobs, TINY),
    "dafnet": (write_pairs, TINY),
    "munit": (write_two_modalities, MUNIT | THIN_TRANSLATOR | {"data.source": "a"}),
    "registration": (write_pairs, REGISTRATION | THIN_TRANSLATOR | {"model.matcher_width": 8,
        "data.source": "a", "data.target": "b"}),
    "pseudo_healthy": (write_blobs_and_healthy, TINY | PSEUDO_HEALTHY),
    "harmonisation": (write_blobs, TINY | {"model.widths": [8, 8]}),
    "midnet": (write_blobs, VIEWS | {"model.target": "domain"}),
    "counterfactual": (write_blobs, VIEWS | {"model.graph": {"image": ["domain"]}}),
    "vae": (write_blobs, VIEWS),
    "infogan": (write_blobs, VIEWS),
    "sequential_vae": (partial(write_beating_phantom, count=12), VIEWS),
    # After a hyphen stands what is special about a further run of a bundle.
    "unet-folds": (write_blobs, TINY),
    "sdnet-own": (write_blobs, OWN_PARTS | {"training.optimizer": "adamw", "data.cutmix": 0.2,
        "data.artefacts": {"ghosting": 0.1}, "data.curve": 0.3, "data.swell": 0.2}),
}  # fmt: skip


def outputs(bundle, model):
    """Return what a model makes of one phantom, through the documented calls."""
    scan = Volume(blob(50)[0], oblique((1.5, 1.5, 6.0), 50))
    moving, fixed, _ = inverted_pair(50, shape=(32, 32, 4))
    match bundle:
        case "dafnet":
            return {"mask": model.segment([moving, fixed]).array}
        case "munit":
            return {"mask": model.segment(scan).array, "image": model.translate(scan).array}
        case "registration":
            return {"displacement": model.register(moving, fixed).displacement_mm}
        case "pseudo_healthy":
            result = model.pseudo_healthy(scan)
            return {"mask": result.lesion.array, "image": result.image.array}
        case "harmonisation":
            return {"image": model.harmonise(scan, "b").array}
        case "midnet":
            return {"probabilities": model.classify(scan).by_slice}
        case "counterfactual":
            changed = model.counterfactual(scan, {"domain": "a"}, {"domain": "b"})
            return {"change": changed.image.array - scan.array}
        case "sequential_vae":
            return {"codes": model.encode(beating_heart(50))}
        case "vae" | "infogan":
            return {"codes": model.encode(scan)}
    return {"mask": model.segment(scan).array}


def store(name, scratch, archive):
    """A checkpoint holds the same weights three times, so an archive is half the folder's size."""
    (write_data, settings), (bundle, _, special) = RUNS[name], name.partition("-")
    given = bundle, write_data(scratch), scratch / "run", None, settings | SHORT
    run = medisent.train(*given, folds=2 if special == "folds" else None)
    if special == "own":
        config = json.loads((path := run / "configs/inference.json").read_text())
        config["postprocessing"]["transforms"].append(ONLY_LV)
        path.write_text(json.dumps(config))
    for pattern in ("*.html", "LICENSE", "lock", "log.txt"):
        for file in list(run.rglob(pattern)):
            file.unlink()
    np.savez_compressed(run / "outputs.npz", **outputs(bundle, medisent.load(run)))
    shutil.make_archive(archive, "xztar", run)


if __name__ == "__main__":
    for name in sys.argv[2:] or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            store(name, Path(folder), f"{sys.argv[1]}/{name}")
