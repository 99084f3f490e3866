"""A whole app in one file, which learns how bright each view is. It uses only the core."""

import pandas as pd
import torch

from medisent.engine.method import Update
from medisent.engine.view_method import ViewMethod, ViewSettings
from medisent.evaluation.request import Evaluation
from medisent.inference.batch import Writer
from medisent.inference.view_model import ViewModel
from medisent.io.atomic import write_text

ENTRY = """\
method: tests.apps.toy:ToyMethod
options: [unit]
description: Tells how bright a scan is
references: []
training:
  weights: {error: 1}
"""


class ToySettings(ViewSettings):
    TASK = "brightness"
    OUTPUT = "vector"

    def network_def(self, data):
        return {
            "_target_": "torch.nn.Conv2d",
            "in_channels": 1,
            "out_channels": 1,
            "kernel_size": 16,
        }


class ToyMethod(ViewMethod):
    Settings = ToySettings
    MODEL = "tests.apps.toy:ToyModel"

    def error(self, image):
        return (self.network(image).flatten() - image.mean((1, 2, 3))).square()

    def step(self, batch, progress):
        yield Update("network", {"error": self.error(batch.image).mean()})

    def measure(self, image, attributes):
        return {"accuracy": -self.error(image)}


class ToyModel(ViewModel):
    DOES = "measure brightness"
    WRITER = "tests.apps.toy:ToyWriter"
    EVALUATION = "tests.apps.toy:evaluate"

    def brightness(self, scan):
        images = torch.cat([frame.images for frame in self.views(scan, None, None)])
        return float(self.apply(images).mean())


class ToyWriter(Writer):
    TITLE = "Measuring"

    def __init__(self, model, inputs, folder, *, overwrite, unit=None):
        super().__init__(model, inputs, folder, overwrite=overwrite)
        self.unit = unit

    def outputs(self):
        return [self.folder / "brightness.txt"]

    def write(self, scan):
        return self.model.brightness(scan.read(self.reader))

    def conclude(self, results, failures):
        lines = [f"{case} {value:.2f} {self.unit}" for case, value in results.items()]
        write_text(self.outputs()[0], "\n".join(lines))


def evaluate(model, request):
    found = {scan.row.case: model.brightness(scan.row.image) for scan in request.inputs}
    scores = pd.DataFrame({"brightness": found})
    return Evaluation(scores, scores.describe(), {})
