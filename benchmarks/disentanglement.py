"""Content and style scores of five models, on scans that show one anatomy in several styles.

    python -m benchmarks.disentanglement FOLDER MINUTES [lgg.csv]

With no manifest it uses the phantom, whose ten test subjects are each imaged by four vendors.
With one, it uses the aligned T1 and FLAIR of the test subjects. Runs in FOLDER are reused.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import interpolate, one_hot

import medisent
from medisent import metrics
from medisent.apps.segmentation.sdnet.swaps import by_regions
from medisent.data.cutting import cut
from medisent.data.grid import NetworkGrid
from medisent.data.manifests.manifest import read_manifest
from medisent.data.phantoms import heart
from medisent.data.settings import DataSettings
from medisent.metrics.similarity import psnr

SIDE, SLICES = 96, 3
#: Each model's bundle and recipe.
MODELS = {
    "sdnet": ("sdnet", None),
    "sdnet_paper": ("sdnet", "sdnet_paper"),
    "munit": ("munit", None),
    "dgnet": ("dgnet", None),
    "vmfnet": ("vmfnet", None),
}


def patches(volume, label, data):
    """Return patches `(SLICES, 1, SIDE, SIDE)` about the labelled structures."""
    grid = NetworkGrid.of(volume, data.spacing_mm)
    image, voxels = grid.image([volume], data).numpy(), np.argwhere(grid.label(label.array) > 0)
    middle = [size // 2 for size in image.shape[1:3]]
    depths = np.percentile(voxels[:, 2], np.linspace(20, 80, SLICES), method="nearest")
    return torch.from_numpy(np.stack([cut(image, [*middle, z], [SIDE] * 2) for z in depths]))


def phantom(folder):
    """Return the manifest, the `data` section, and test patches `(styles, n, 1, x, y)`."""
    if not (manifest := folder / "data/manifest.csv").exists():
        table = pd.read_csv(heart.write_phantoms(manifest.parent, subjects=8, held_out=""))
        sides = np.where(table["domain"].isin(["vendor A", "vendor B"]), "ab", "cd")
        table.assign(modality=sides).to_csv(manifest, index=False)  # munit needs two sides
    data = {"spacing_mm": [2, 2], "source": "ab", "target": "cd"}
    scans = [[heart.cine_phantom(n, v, 0) for n in range(1000, 1010)] for v in heart.VENDORS]
    grid = DataSettings(spacing_mm=[2, 2])
    return manifest, data, torch.stack([torch.cat([patches(*s, grid) for s in v]) for v in scans])


def glioma(manifest):
    """Return the same for the subjects of a manifest who have both T1 and FLAIR."""
    rows = {(r.subject, r.modality): r for r in read_manifest(manifest) if r.split == "test"}
    subjects = [subject for subject, modality in rows if modality == "t1"]
    spacing_mm = list(medisent.read_volume(rows[subjects[0], "t1"].image).spacing_mm[:2])

    def read(row):
        scan = medisent.read_volume(row.image)
        label = medisent.read_label(row.label, like=scan)
        return patches(scan, label, DataSettings(spacing_mm=spacing_mm))

    images = [
        torch.cat([read(rows[s, modality]) for s in subjects]) for modality in ("flair", "t1")
    ]
    data = {"spacing_mm": spacing_mm, "source": "flair", "target": "t1"}
    return manifest, data, torch.stack(images)


def trained(name, folder, manifest, data, minutes):
    bundle, recipe = MODELS[name]
    if not (folder / name / "provenance.json").exists():
        sides = data if bundle == "munit" else {"spacing_mm": data["spacing_mm"], "stacked": False}
        overrides = {f"data.{key}": value for key, value in sides.items()}
        overrides |= {"training.minutes": minutes, "data.validation": 0, "model.cardiac": False}
        medisent.train(
            bundle, manifest, folder / name, recipe, overrides | {"model.spatial_dims": 2}
        )
    return medisent.load(folder / name).network


@torch.no_grad()
def codes(network, images):
    """Return the contents and the styles, each by style and patch."""
    sides = [
        (2 * n // len(images),) * isinstance(network, medisent.networks.MUNIT)
        for n in range(len(images))
    ]
    parts = [network.decompose(x, *side)[:2] for x, side in zip(images, sides, strict=True)]
    contents, styles = zip(*parts, strict=True)
    return [interpolate(maps, SIDE // 2, mode="area") for maps in contents], styles


def scores(images, contents, styles):
    """Return each score, and then its value with the pairing shuffled."""
    pairs = [(a, b) for a in range(len(images)) for b in range(a)]
    agreement = np.mean([metrics.content_agreement(contents[a], contents[b]) for a, b in pairs], 0)
    count = len(images[0])
    held = np.tile(np.arange(count) >= SLICES * round(0.7 * count / SLICES), len(images))
    images, content, style = (torch.cat(list(part)) for part in (images, contents, styles))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    found = {"agreement": agreement}
    for name, code in (("content", content), ("style", style)):
        if code.shape[1]:
            both = (
                metrics.information_over_bias(c, images, test=held) for c in (code, code[order])
            )
            found[f"information over bias, {name}"] = [result.ratio for result in both]
    if style.shape[1]:
        found["distance correlation"] = [
            metrics.distance_correlation(content, style),
            metrics.shuffled_distance_correlation(content, style),
        ]
    return {
        (name, kind): value
        for name, values in found.items()
        for kind, value in zip(("", "shuffled"), values, strict=True)
    }


def image_as_content(images):
    """Return codes that separate nothing: the image, and its intensity quantiles."""
    quantiles = images.flatten(2).quantile(torch.linspace(0.05, 0.95, 8), 2).movedim(0, 2)
    return [interpolate(x, SIDE // 2, mode="area") for x in images], quantiles


def true_codes(images):
    """Return the phantom's own tissue maps, and its vendors."""
    size, margin, maps = round(heart.FIELD_MM / 2), round(heart.FIELD_MM / 4) - SIDE // 2, []
    for seed in range(1000, 1010):
        tissues, label = heart.phantom_anatomy(seed, 0, size)
        hot = one_hot(torch.from_numpy(tissues), 7).movedim(-1, 0).float().numpy()
        scan = heart.cine_phantom(seed, "A", 0)[0]
        grid = NetworkGrid.of(scan, [2, 2])
        depths = np.percentile(
            np.argwhere(grid.label(label) > 0)[:, 2], np.linspace(20, 80, SLICES), method="nearest"
        )
        oriented = np.stack([grid.label(channel.astype(np.uint8)) for channel in hot])
        maps += [oriented[:, margin:-margin, margin:-margin, z] for z in depths]
    content = interpolate(torch.from_numpy(np.stack(maps)).float(), SIDE // 2, mode="area")
    return [content] * len(images), torch.eye(len(images))[:, None].expand(-1, len(content), -1)


@torch.no_grad()
def swap_gains(network, images):
    """Return how many dB nearer to vendor B's true scan a rendering of vendor A's scan is."""
    parts, gains = [network.decompose(x) for x in images], []
    for a, b in ((a, b) for a in range(len(images)) for b in range(len(images)) if a != b):
        anatomy, style = parts[a].anatomy, parts[b].style
        others = (
            style.sum(0) - style.unflatten(0, (-1, SLICES)).sum(1).repeat_interleave(SLICES, 0)
        ) / (len(style) - SLICES)
        renderings = {
            "decoder, the true scan's style": network.render(anatomy, style),
            "decoder, the mean style of the vendor's other subjects": network.render(
                anatomy, others
            ),
            "regions, the true scan's style": by_regions(network, images[a], images[b]),
        }
        before = psnr(images[a], images[b])
        gains.append(
            {n: float((psnr(x, images[b]) - before).mean()) for n, x in renderings.items()}
        )
    return pd.DataFrame(gains).agg(["mean", "min", "max"]).T


def main(folder, minutes, manifest=None):
    folder = Path(folder)
    training, data, images = glioma(manifest) if manifest else phantom(folder)
    table = {"the image itself": scores(images, *image_as_content(images))}
    if not manifest:
        table["the true factors"] = scores(images, *true_codes(images))
    for name in MODELS:
        network = trained(name, folder, training, data, minutes)
        table[name] = scores(images, *codes(network, images))
        if name == "sdnet":
            print(swap_gains(network, images).round(2).to_string())
    print(pd.DataFrame(table).T.round(2).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
