"""What `test_ranks` runs under torchrun. Starting ranks is slow, so one launch does it all."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import monai.bundle
import torch

import medisent
from medisent.apps.segmentation.method import SegmentationMethod
from medisent.catalogue.bundles import find_bundle
from medisent.cli.main import main
from medisent.engine.learner import Learner
from tests.apps.pseudo_healthy.test_pseudo_healthy import SMALL
from tests.helpers import TINY
from tests.modalities import MUNIT, REGISTRATION

BUSY = TINY | {
    "model.adversary": True,
    "model.factors": 1,
    "model.pseudo_start": 0.2,
    "data.labelled": 2,
    "training.steps": 8,
    "training.checkpoint_seconds": 0,
}
#: Each bundle's manifest and settings.
BUNDLES = {
    "sdnet": ("blobs", BUSY),
    "unet": ("blobs", TINY | {"training.steps": None, "training.minutes": 0.03}),
    "dgnet": ("blobs", TINY),
    "vmfnet": ("blobs", TINY),
    "munit": ("modalities", MUNIT | {"model.shared": False, "data.source": "a"}),
    "registration": ("pairs", REGISTRATION | {"data.source": "a", "data.target": "b"}),
    "pseudo_healthy": ("heads", SMALL | {"model.critic_steps": 2, "training.steps": 6}),
    "dafnet": ("pairs", TINY),
    "harmonisation": ("blobs", TINY),
    "midnet": ("blobs", TINY | {"model.target": "domain", "model.independence": "mine"}),
    "counterfactual": ("blobs", TINY | {"model.graph": {"image": ["domain"]}}),
    "vae": ("blobs", TINY | {"model.objective": "factor"}),
    "infogan": ("blobs", TINY),
    "sequential_vae": ("cines", TINY),
}
#: With these, no term depends on which other patches are in the batch, but for the batch's Dice.
PLAIN = TINY | {"model.norm": "group", "training.steps": 3, "training.precision": "float32"}
JOINED = {
    "unet": PLAIN,
    "sdnet": PLAIN | {"model.decoded": 99, "model.consistency": 0, "model.cross_style": False},
}


def without_noise():
    return patch("torch.randn_like", torch.zeros_like)


def command(*words):
    try:
        main(list(map(str, words)))
    except SystemExit as stop:
        return stop.code


def refusal(work):
    try:
        work()
    except medisent.MedisentError as error:
        return str(error)


def work(folder, rank):
    blobs, out, found = folder / "blobs/manifest.csv", folder / "out", {}
    step = Learner.step

    def dying(self, batch, progress, meanwhile):
        if rank and progress > 0.5 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        return step(self, batch, progress, meanwhile)

    with patch.object(Learner, "step", dying):
        medisent.train("sdnet", blobs, out / "killed", None, BUSY, resume=True)

    replace, score, found["wrote"], found["validated"] = (
        os.replace,
        SegmentationMethod._score,
        [],
        0,
    )

    def writing(source, target):
        found["wrote"].append(str(target))
        replace(source, target)

    def scoring(self, case):
        found["validated"] += 1
        return score(self, case)

    with patch("os.replace", writing):
        for name, (data, overrides) in BUNDLES.items():
            medisent.train(name, folder / data / "manifest.csv", out / name, None, overrides)
    with without_noise():
        for name, overrides in JOINED.items():
            medisent.train(name, blobs, out / f"joined_{name}", None, overrides)
    typed = {key.replace(".", "::"): value for key, value in TINY.items()}
    with patch.object(SegmentationMethod, "_score", scoring):
        config = str(find_bundle("sdnet").folder / "configs/train.json")
        monai.bundle.run(
            config_file=config, manifest=str(blobs), output_dir=str(out / "a"), **typed
        )

    # As if rank 1 were on a node that does not see rank 0's disk.
    for steps in (2, 4):
        overrides = TINY | {"training.steps": steps}
        medisent.train("unet", blobs, out / f"disk{rank}", None, overrides, resume=True)

    def drifting(self, *given):
        self.method.network.head.bias.data += rank
        return step(self, *given)

    with patch.object(Learner, "step", drifting), patch("warnings.warn") as warn:
        medisent.train("unet", blobs, out / "drifted", None, TINY)
    found["warned"] = [str(call.args[0]) for call in warn.call_args_list]
    found["refusals"] = [
        refusal(lambda: medisent.train("unet", blobs, out / "unet")),
        refusal(lambda: medisent.train("unet", "absent.csv" if rank else blobs, out / "b")),
        refusal(lambda: medisent.train("unet", blobs, out / "c", None, {"training.seed": rank})),
    ]

    written, found["wrote"] = found["wrote"], []
    with patch("os.replace", writing):
        given = folder / "broken.csv", "--model", out / "sdnet", "--split", "all"
        found["codes"] = [
            command("segment", *given, "--no-report", "-o", out / "masks"),
            command("evaluate", *given, "-o", out / "scores"),
            command("adapt", out / "sdnet", blobs, "-o", out / "adapted"),
        ]
        monai.bundle.run(
            config_file=str(out / "unet/configs/inference.json"),
            bundle_root=str(out / "unet"),
            manifest=str(blobs),
            output_dir=str(out / "bundled"),
            report=False,
        )
    found |= {"wrote": written, "inferred": found["wrote"]}
    for verb, name in (("translate", "munit"), ("pseudo-healthy", "pseudo_healthy")):
        manifest = folder / BUNDLES[name][0] / "manifest.csv"
        found[verb] = command(verb, manifest, "--model", out / name, "-o", out / verb)
    monai.bundle.run(
        config_file=str(out / "registration/configs/inference.json"),
        bundle_root=str(out / "registration"),
        manifest=str(folder / "pairs/manifest.csv"),
        output_dir=str(out / "register"),
    )
    (folder / f"rank{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    with patch("medisent.reports.training.training_blocks", lambda *_: []):  # as in conftest.py
        work(Path(sys.argv[1]), int(os.environ["RANK"]))
