"""Draw the manual's pictures of the phantom: `python docs/make_pictures.py RUN`.

RUN is an `sdnet` run on the phantom, such as `demo/run`. The review page needs Chromium.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from matplotlib.colors import to_rgb
from playwright.sync_api import sync_playwright

import medisent
from medisent.apps.segmentation.sdnet.report import MUTED
from medisent.data.augmentation.regions import in_style, style_of
from medisent.data.phantoms.heart import VENDORS, cine_phantom, write_phantoms
from medisent.io.colours import colour
from medisent.reports.drawing import panels, show

DOCS = Path(__file__).parent
GREY = {"vmin": 0, "vmax": 1, "interpolation": "bilinear"}


@torch.no_grad()
def decomposition(run: str) -> None:
    """Draw each vendor's image, its anatomy, and the decoder's renderings."""
    model = medisent.load(run, "cpu")
    scans = [cine_phantom(100 + n, vendor, 0.0)[0] for n, vendor in enumerate(VENDORS)]
    images = torch.stack([model.prepare([scan])["image"][..., 2] for scan in scans])
    anatomy, style = model.network.decompose(images)[:2]
    classes = len(model.classes)
    palette = np.array([to_rgb(shade) for shade in (*map(colour, range(classes)), *MUTED)])
    channels = anatomy.movedim(1, -1).numpy()
    columns = {
        "image": images[:, 0],
        "anatomy": channels @ palette / channels.sum(-1, keepdims=True),
        "reconstruction": model.network.render(anatomy, style)[:, 0],
        "in vendor A's style": model.network.render(anatomy, style[:1].expand_as(style))[:, 0],
    }
    figure, axes = panels(2, 2 * len(columns), width=1.4, height=1.6)
    for index, (row, vendor) in enumerate(
        zip(axes.reshape(len(VENDORS), -1), VENDORS, strict=True)
    ):
        for plot, (title, pictures) in zip(row, columns.items(), strict=True):
            name = f"vendor {vendor}" if title == "image" else title
            show(plot, np.asarray(pictures[index]), name, **GREY)
    figure.savefig(DOCS / "sdnet.png", dpi=100, bbox_inches="tight")


def real_styles() -> None:
    """Draw one labelled scan in the style of each other vendor, with no network."""

    def middle_slice(subject: int, vendor: str) -> tuple[torch.Tensor, torch.Tensor]:
        image, label = (volume.array[..., 2] for volume in cine_phantom(subject, vendor, 0.0))
        scaled = torch.tensor(image / np.percentile(image, 99.5)).float()
        return scaled[None, None], torch.tensor(label).long()[None]

    image, regions = middle_slice(100, "A")
    pictures = {"a labelled scan": image}
    for subject, vendor in enumerate(list(VENDORS)[1:], 101):
        other = middle_slice(subject, vendor)
        pictures[f"a scan by {vendor}"] = other[0]
        pictures[f"the first, in {vendor}'s style"] = in_style(image, regions, style_of(*other, 4))
    figure, (axes,) = panels(1, len(pictures), width=1.65, height=1.6)
    for plot, (title, picture) in zip(axes, pictures.items(), strict=True):
        show(plot, picture[0, 0].numpy(), title, **GREY)
    figure.savefig(DOCS / "swaps.png", dpi=110, bbox_inches="tight")


def review_page(run: str) -> None:
    """Take a screenshot of a case in a results folder."""
    with TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        manifest = write_phantoms(folder / "hearts", subjects=2)
        scans = [manifest.parent / image for image in pd.read_csv(manifest)["image"][-3:]]
        command = ["medisent", "segment", *scans, "-o", folder / "results", "--model", run]
        subprocess.run([sys.executable, "-m", *command], check=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 775})
        page.goto((folder / "results/index.html").as_uri())
        page.locator("table a").first.click()
        page.wait_for_timeout(1000)
        page.screenshot(path=DOCS / "review.png")


if __name__ == "__main__":
    decomposition(sys.argv[1])
    real_styles()
    review_page(sys.argv[1])
