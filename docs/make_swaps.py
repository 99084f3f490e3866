"""Draw the README's style swaps from the phantom: `python docs/make_swaps.py`."""

from pathlib import Path

import numpy as np
import torch

from medisent.data.augmentation.regions import in_style, style_of
from medisent.data.phantoms.heart import VENDORS, cine_phantom
from medisent.reports.drawing import panels, show


def middle_slice(subject: int, vendor: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a batch of one image, from 0 to 1, and its label."""
    image, label = (volume.array[..., 2] for volume in cine_phantom(subject, vendor, 0.0))
    scaled = torch.tensor(image / np.percentile(image, 99.5)).float()
    return scaled[None, None], torch.tensor(label).long()[None]


image, regions = middle_slice(100, "A")
donors = [vendor for vendor in VENDORS if vendor != "A"]
figure, (axes,) = panels(1, 1 + 2 * len(donors), width=1.65, height=1.6)
pictures = {"a labelled scan": image}
for subject, vendor in enumerate(donors, 101):
    donor = middle_slice(subject, vendor)
    pictures[f"a scan by {vendor}"] = donor[0]
    pictures[f"the first, in {vendor}'s style"] = in_style(image, regions, style_of(*donor, 4))
for plot, (title, picture) in zip(axes, pictures.items(), strict=True):
    show(plot, picture[0, 0].numpy(), title, vmin=0, vmax=1, interpolation="bilinear")
figure.savefig(Path(__file__).with_name("swaps.png"), dpi=110, bbox_inches="tight")
