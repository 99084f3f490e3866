import itertools

import numpy as np
import pytest

from medisent import Volume
from medisent.reports.cases import case_view, draw_case
from tests.helpers import reorder


@pytest.mark.parametrize(
    ("order", "flips"), list(itertools.product([(0, 1, 2), (2, 0, 1)], [(1, 1, 1), (-1, -1, 1)]))
)
def test_the_marks_and_the_scale_bar_are_true_however_the_file_is_ordered(order, flips):
    mask = np.ones((100, 80, 3), np.uint8)
    image = np.zeros(mask.shape)
    image[70:, 60:] = 1  # the patient's right and front
    affine = np.diag([2.0, 1.5, 8, 1])
    scan, mask = (
        Volume(*reorder(image, affine, order, flips)),
        reorder(mask, affine, order, flips)[0],
    )
    figure = draw_case(case_view("", scan, mask, mask, ["a"]))
    axes = figure.axes[0]
    assert [text.get_text() for text in axes.texts] == ["R", "A", "50 mm"]
    bright = np.argwhere(axes.images[0].get_array()).mean(0)[::-1]
    across, up = axes.transLimits.transform(bright)
    assert across < 0.3 < 0.7 < up
    assert np.ptp(axes.lines[0].get_xdata()) == pytest.approx(50 / 200)
