"""A trained `harmonisation` run, ready to render whole scans in a site's contrast."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.harmonisation.layers import (
    Layered,
    SiteStyle,
    are_comparable,
    level_curve,
    restyled,
)
from medisent.apps.harmonisation.sampler import DARK, draw_tiles
from medisent.catalogue.settings import Settings
from medisent.data.grid import NetworkGrid, intensity_scale
from medisent.data.orientation import Orientation
from medisent.errors import SettingsError, suggest
from medisent.inference.model import Model
from medisent.inference.transforms import Scan, load_scan
from medisent.io.volume import Volume, synthetic_like
from medisent.networks.harmoniser import LEVELS, levels_of, measure_tiles
from medisent.networks.inference import blend_widely
from medisent.progress import track
from medisent.runs import folder as runs

#: How many sets of tiles a scan's contrast is the mean of.
DRAWS = 16
#: How many of the tissue's levels are matched. The brightest quarter, with any lesion, is not.
MATCHED = 7


class Look(NamedTuple):
    """A scan's or a site's contrast, as the network measures it.

    Attributes:
        measures: `(1, n)`, as the network takes them.
        span: The values that its 0 and 1 stand for.
        site: Its domain and modality, if it is a training site's.
    """

    measures: Tensor
    span: tuple[float, float]
    site: tuple[str, str] | None = None


class HarmonisationModel(Model):
    """It changes contrast, sharpness and noise, within a modality."""

    DOES = "harmonise"
    WRITER = "medisent.apps.harmonisation.writer:HarmonisationWriter"
    EVALUATION = "medisent.apps.harmonisation.evaluation:evaluate"
    TAKES_JUDGE = True

    def __init__(self, folder: Path, settings: Settings, **parts: Any) -> None:
        super().__init__(folder, settings, **parts)
        stored = runs.read_fitted(folder / runs.STYLES, self._styles, self.weights_sha256)
        #: Of the sites that had enough subjects.
        self.styles = stored or {}

    def _styles(self, sites: list[Any]) -> dict[tuple[str, str], SiteStyle]:
        return {key: SiteStyle(**s) for key, s in zip(self.sites, sites, strict=True) if s}

    @property
    def sites(self) -> list[tuple[str, str]]:
        """The domain and the modality of each site that it knows. The first is the default."""
        return [site.key for site in self.settings.model.sites]  # type: ignore[attr-defined]

    def site(self, name: str | None) -> str:
        """Return a domain as the run spells it, and refuse an unknown one."""
        domains = {domain.casefold(): domain for domain, _ in self.sites}
        if name is not None and str(name).strip().casefold() not in domains:
            raise SettingsError(
                f"This run knows no site {name!r}. {suggest(name, domains.values())} For a new "
                "site, give one of its scans as --reference."
            )
        return self.sites[0][0] if name is None else domains[str(name).strip().casefold()]

    def look(self, site: str | None, modality: str | None) -> Look:
        """Return the mean contrast of a site's training scans."""
        domain, known = self.site(site), {known_modality for _, known_modality in self.sites}
        modality = (modality or "").strip().lower()
        if len(known) == 1 and "" in (modality, *known):
            (modality,) = known
        if (domain, modality) not in self.sites:
            modalities = " and ".join(
                known_modality or "unnamed" for name, known_modality in self.sites if name == domain
            )
            raise SettingsError(
                f"For the site {domain}, this run knows {modalities} scans, and this scan is "
                f"{modality or 'unnamed'}. Name the scan's modality with --modality or the "
                "`modality` column, or choose another --site."
            )
        index, parts = self.sites.index((domain, modality)), self._parts
        return Look(
            parts[0].typical[index : index + 1], parts[1].sites[index].span, self.sites[index]
        )

    def look_of(self, volume: Volume) -> Look:
        """Return the contrast of one scan."""
        zero, unit = intensity_scale(volume.array, self.settings.data)
        return self._look(volume, (zero, zero + unit))

    def _look(self, volume: Volume, span: tuple[float, float]) -> Look:
        image, random = self._image(volume, span), np.random.default_rng(0)
        tiles = np.stack([draw_tiles(image[0].numpy(), random) for _ in range(DRAWS)])
        measures = measure_tiles(torch.from_numpy(tiles), DARK).mean(0, True)
        return Look(measures.to(self.device), span)

    def harmonise(
        self,
        scan: Scan,
        site: str | None = None,
        *,
        origin: str | None = None,
        reference: Scan | None = None,
        modality: str | None = None,
        series: str | int | None = None,
    ) -> Volume:
        """Return a 3D or 4D scan in a site's contrast and units, marked as synthetic.

        Args:
            scan: A path or a volume, from any site. The result is on its grid.
            site: A training `domain`. By default the one with the most scans.
            origin: The training `domain` that the scan is from, if it is from one.
            reference: In place of `site`, a scan whose contrast to take.
            modality: The scan's, if the run knows several.
            series: Which scan of a DICOM folder, as for `read_volume`.
        """
        if reference is not None and (site is not None or origin is not None):
            raise SettingsError("Give either a site and any origin, or a reference, not both.")
        look = (
            self.look(site, modality) if reference is None else self.look_of(load_scan(reference))
        )
        return self.rendered(load_scan(scan, series), look, origin and self.site(origin))

    def rendered(self, volume: Volume, look: Look, origin: str | None = None) -> Volume:
        """Harmonise by both sites' styles if they are known, and else by the scan's own contrast.

        All frames are changed as the first one is, so that they stay comparable.
        """
        known = {domain.casefold(): domain for domain, _ in self.sites}.get(
            (origin or "").casefold()
        )
        source = self.styles.get((known, look.site[1])) if known and look.site else None
        array = None
        if source and look.site in self.styles and self._parts[1].match_levels:
            array = self._between_sites(volume, source, self.styles[look.site], look)
        if array is None:
            array = self._by_contrast(volume, look)
        array = array * np.ptp(look.span) + look.span[0]
        array = array.clip(min=0) if look.span[0] >= 0 else array
        return synthetic_like(volume, array)

    def _between_sites(
        self, volume: Volume, source: SiteStyle, target: SiteStyle, look: Look
    ) -> np.ndarray | None:
        """Curves change each layer's intensities. The network changes only sharpness and noise."""
        zero, unit = intensity_scale(volume.at(0).array, self.settings.data)
        turn, count = Orientation.of(volume), len(LEVELS)
        images = [(turn.apply(volume.at(at).array) - zero) / unit for at in range(volume.frames)]
        first = Layered.of(images[0], turn.spacing_mm[:2])
        if not are_comparable(first, source, target):
            return None
        curved = [
            replace(volume.at(0), array=turn.undo(restyled(image, first, source, target)))
            for image in images
        ]
        current = self._look(curved[0], (0.0, 1.0))
        wanted = torch.cat([current.measures[:, :count], look.measures[:, count:]], 1)
        frames = track(curved, "Harmonising frames")
        return np.stack([self._frame(frame, current, wanted) for frame in frames], -1)

    def _by_contrast(self, volume: Volume, look: Look) -> np.ndarray:
        """The network changes the contrast too, and one curve then meets the tissue's levels."""
        original, frames = self.look_of(volume), track(range(volume.frames), "Harmonising frames")
        array = np.stack([self._frame(volume.at(at), original, look.measures) for at in frames], -1)
        if not self._parts[1].match_levels:
            return array
        made = self.look_of(replace(volume.at(0), array=array[..., 0]))
        levels = (levels_of(each.measures)[0, :MATCHED].cpu().numpy() for each in (made, look))
        return level_curve((array - made.span[0]) / np.ptp(made.span), *levels)

    @torch.inference_mode()
    def _frame(self, volume: Volume, look: Look, measures: Tensor) -> np.ndarray:
        """Only the change goes through the network's grid, so finer detail and outliers stay."""
        network, image = self._parts[0], self._image(volume, look.span)[None]

        def render(images: Tensor) -> Tensor:
            return network.render(network.anatomy(images, look.measures), measures)

        made = blend_widely(image.to(self.device), render, self.settings.model.spatial_dims)
        grid = NetworkGrid.of(volume, self.settings.data.spacing_mm or ())
        values = (volume.array.astype(np.float32) - look.span[0]) / np.ptp(look.span)
        return values + grid.values((made.cpu() - image)[0, 0])

    @property
    def _parts(self) -> tuple[Any, Any]:
        return self.network, self.settings.model

    def _image(self, volume: Volume, span: tuple[float, float]) -> Tensor:
        data = self.settings.data.model_copy(update={"normalisation": "window", "window": span})
        return NetworkGrid.of(volume, data.spacing_mm or ()).image([volume.at(0)], data)
