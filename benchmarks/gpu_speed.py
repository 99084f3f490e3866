"""Training and sliding-window inference on one device: medisent beside MONAI's own.

    python -m benchmarks.gpu_speed [DEVICE [SECONDS [FRAMES]]]

Each of three trainings takes SECONDS, by default 45, so that all of it takes about five minutes.
MONAI's trains the same U-Net on the same size of batch, from a `CacheDataset` on the device, with
Adam and fewer augmentations. Inference starts with scans on the CPU, on the network's grid, and
ends with probabilities there.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from ignite.engine import Events
from monai import transforms
from monai.data import CacheDataset, ThreadDataLoader
from monai.engines import SupervisedTrainer
from monai.inferers import SliceInferer, SlidingWindowInferer
from monai.losses import DiceCELoss
from torch.nn import functional

import medisent
from benchmarks.cardiac_speed import seconds
from medisent.data.manifests.manifest import read_manifest
from medisent.data.phantoms.heart import write_phantoms
from medisent.networks import UNet
from medisent.networks.inference import WindowInferer, placed
from tests.hearts import phantom_cine

SIZE, PATCH, BATCH, WIDTHS = 256, 96, 8, [16, 32, 64, 128]


def show(title, rates):
    print(title)
    for name, rate in rates.items():
        print(f"  {name}: {rate:.1f}, {rate / next(iter(rates.values())):.1f} times", flush=True)


def rates_of(ways, work):
    """The median of three after a warm-up."""
    return {
        name: work / statistics.median([seconds(way) for _ in range(4)][-3:])
        for name, way in ways.items()
    }


def monai_steps(manifest, device, budget):
    keys, slices = ["image", "label"], []
    for row in read_manifest(manifest):
        image, label = (medisent.read_volume(path).array for path in (row.image, row.label))
        pairs = np.moveaxis([image / image.max(), label], -1, 0).astype(np.float32)
        slices += [{"image": pair[:1], "label": pair[1:]} for pair in pairs]
    steps = [
        transforms.EnsureTyped(keys, device=device, track_meta=False),
        transforms.RandAffined(
            keys, (PATCH, PATCH), 1.0, np.pi, scale_range=0.3, mode=("bilinear", "nearest")
        ),
        transforms.RandGaussianNoised("image", 0.3, std=0.03),
        transforms.RandAdjustContrastd("image", 1.0, (0.6, 1.8)),
    ]
    dataset = CacheDataset(slices, transforms.Compose(steps), copy_cache=False, progress=False)
    network, times = UNet(2, 1, 4, widths=WIDTHS).to(device), []
    trainer = SupervisedTrainer(
        device,
        10**6,
        ThreadDataLoader(dataset, batch_size=BATCH, shuffle=True, drop_last=True),
        network,
        torch.optim.AdamW(network.parameters()),
        DiceCELoss(to_onehot_y=True, softmax=True),
        amp=device != "cpu",
        decollate=False,
    )

    @trainer.on(Events.ITERATION_COMPLETED)
    def count():
        times.append(time.monotonic())
        if times[-1] - times[0] > budget:
            trainer.terminate()

    trainer.run()
    later = times[len(times) // 4 :]
    return (len(later) - 1) / (later[-1] - later[0])


def our_steps(bundle, manifest, device, budget):
    overrides = {"model.widths": WIDTHS, "data.patch_size": PATCH, "data.validation": 0}
    overrides |= {"model.stem_stride": 2, "training.minutes": budget / 60}
    run = medisent.train(bundle, manifest, manifest.parent / bundle, None, overrides, device=device)
    history = pd.read_csv(run / "history.csv")
    first, last = history.iloc[len(history) // 4], history.iloc[-1]
    return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def training(device, budget):
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_phantoms(Path(folder), subjects=2)
        rates = {"MONAI's SupervisedTrainer": monai_steps(manifest, device, budget)}
        rates |= {name: our_steps(name, manifest, device, budget) for name in ("unet", "sdnet")}
    show("Steps a second", rates)


@torch.inference_mode()
def volume(device):
    network, window = UNet(3, 1, 4, widths=WIDTHS).to(device).eval(), (96, 96, 96)
    scan = torch.rand(1, 1, *[144 if device == "cpu" else 256] * 3)
    stock = SlidingWindowInferer(window, 4, overlap=0.25, mode="gaussian")
    ours = WindowInferer(window)
    ways = {
        "MONAI's, 4 windows at once": lambda: stock(scan.to(device), network).softmax(1).cpu(),
        "medisent": lambda: ours(placed(scan, torch.device(device)), network).cpu(),
    }
    show("Million voxels a second, in 3D", rates_of(ways, scan.numel() / 1e6))


@torch.inference_mode()
def cine(device, count):
    model, scan = medisent.load("cardiac_cine", device), phantom_cine()[0]
    frames = [model.prepare([scan.at(n % scan.frames)])["image"] for n in range(int(count))]
    frames = [
        functional.pad(frame, (0, 0, 0, SIZE - frame.shape[2], 0, SIZE - frame.shape[1]))
        for frame in frames
    ]

    def stock(network, window, **options):
        inferer = SliceInferer(spatial_dim=2, roi_size=window, **options)
        return [inferer(frame[None].to(device), network).softmax(1).cpu() for frame in frames]

    def ours(mixed):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=mixed):
            images = (placed(frame, model.device) for frame in frames)
            return [output.cpu() for output in model.inferer.frames(images, model.network)]

    ways = {
        "MONAI's window of the training patch": lambda: stock(model.network, (128, 128)),
        "MONAI's window of a whole slice, 4 at once": lambda: stock(
            model.network, (SIZE, SIZE), sw_batch_size=4
        ),
        "medisent": lambda: ours(False),
    }
    ways |= {} if device == "cpu" else {"medisent, bfloat16": lambda: ours(True)}
    show("Slices a second, in a cine", rates_of(ways, len(frames) * frames[0].shape[3]))


def main(device="cuda", budget=45, frames=30):
    training(device, float(budget))
    cine(device, frames)
    volume(device)


if __name__ == "__main__":
    main(*sys.argv[1:])
