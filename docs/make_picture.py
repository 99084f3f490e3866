"""Draw the README's picture from the demo's run: `python docs/make_picture.py demo/run`."""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import ListedColormap

import medisent
from medisent.apps.segmentation.sdnet.report import MUTED
from medisent.data.phantoms.heart import VENDORS, cine_phantom
from medisent.io.colours import colour
from medisent.reports.drawing import outline, panels, show

model = medisent.load(sys.argv[1], "cpu")
figure, axes = panels(1, 2 * len(VENDORS), width=1.45, height=1.4)
for index, vendor in enumerate(VENDORS):
    image = model.prepare([cine_phantom(100, vendor, 0.0)[0]])["image"][None, ..., 2]
    with torch.no_grad():
        mask, channels = model.network(image)[0].argmax(0), model.network.anatomy(image)[0]
    tied = len(model.classes)
    order = [*range(tied), *(tied + channels[tied:].sum((1, 2)).argsort(descending=True))]
    palette = ListedColormap([*map(colour, range(tied)), *MUTED])
    name = f"vendor {vendor}" + " (unseen)" * (vendor == "D")
    show(axes[0, index], image[0, 0].numpy(), name, vmin=0, vmax=1, interpolation="bilinear")
    outline(axes[0, index], mask.numpy(), tied, linewidths=0.8)
    anatomy = np.asarray(channels[torch.tensor(order)].argmax(0))
    style = {"cmap": palette, "vmin": 0, "vmax": palette.N}
    show(axes[0, index + len(VENDORS)], anatomy, f"anatomy from {vendor}", **style)
figure.savefig(Path(__file__).with_name("phantom.png"), dpi=110, bbox_inches="tight")
