"""Looking at a page in a browser."""

import io

import numpy as np
from PIL import Image

from medisent.io.colours import rgb


def open_page(page, path):
    """Open a page, wait for its viewers, and return what finds a part of the first."""
    page.goto(path.as_uri())
    page.wait_for_function(
        "[...document.querySelectorAll('.viewer')].every((v) => 'ready' in v.dataset)"
    )
    widths = "[document.documentElement, ...document.querySelectorAll('.table')]"
    assert not page.evaluate(f"{widths}.some((box) => box.scrollWidth > box.clientWidth)")
    assert path.stat().st_size < 5_000_000
    return lambda name: page.locator(f"[data-part={name}]").first


def screen(page, plane=0):
    """Return the pixels `(row, column, RGB)` of one of the viewer's planes."""
    picture = page.locator("[data-part=plane]").nth(plane).screenshot()
    return np.asarray(Image.open(io.BytesIO(picture)))[..., :3].astype(int)


def contour_box(page, index, plane=0):
    """Return the corners `(x, y)` of the box around a class's contour, as shares of the plane."""
    pixels = screen(page, plane)
    found = np.argwhere(np.abs(pixels - rgb(index)).max(2) < 45)[:, ::-1] / pixels.shape[1::-1]
    return np.array([found.min(0), found.max(0)]) if found.size else np.zeros((2, 2))
