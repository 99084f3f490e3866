"""A trained `sdnet` run."""

from typing import Any

from medisent.apps.segmentation.model import Segmenter


class SDNetModel(Segmenter):
    """A trained SDNet, whose anatomy and style can be explained and mixed with another scan's."""

    EXPLANATION = "medisent.apps.segmentation.sdnet.explanation:explain"

    def __init__(self, *arguments: Any, **parts: Any) -> None:
        super().__init__(*arguments, **parts)
        self.network.read_tied = self.settings.values()["model"]["read_tied"]  # may be overridden
