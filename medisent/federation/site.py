"""One site's part: train on its own scans in each round, and send back the shared weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.fl.client import MonaiAlgo
from monai.fl.utils.exchange_object import ExchangeObject
from torch import Tensor

from medisent.catalogue.bundles import PARTS, find_bundle
from medisent.errors import MedisentError, SettingsError, unwrapped
from medisent.io.atomic import write_text

#: Names the folder with a site's `manifest.csv`. `{site}` in it stands for the site's name.
HOME = "MEDISENT_SITE"
#: In that folder: why the site gave up. The server is not told, since it may name scans.
REFUSAL = "error.txt"


class Site:
    """A run that trains in rounds, under `MonaiAlgo`.

    Args:
        job: As `federation.job` writes it.
        home: Holds `manifest.csv`, and gets the run in a folder of the job's name.
    """

    def __init__(self, job: Mapping[str, Any], home: Path) -> None:
        settings = {
            key if section == PARTS else f"{section}::{key}": value
            for section, values in job["settings"].items()
            for key, value in values.items()
        }
        places = {"manifest": str(home / "manifest.csv"), "output_dir": str(home / job["name"])}
        self.algo = MonaiAlgo(
            str(find_bundle(job["bundle"]).folder),
            send_weight_diff=False,
            train_kwargs=settings | places | {"device": job["device"]},
            config_evaluate_filename=None,
        )
        try:
            self.algo.initialize()
        except RuntimeError as error:  # MONAI wraps whatever a constructor raises
            raise unwrapped(error) from None
        self.session = self.algo.train_workflow.parser.get_parsed_content("plan")
        if job.get("assumes_no_units") and any(
            units and units.kind in ("CT", "PET")
            for facts in self.session.plan.facts.values()
            for units in facts.units
        ):
            self.session.close()
            raise SettingsError(
                "This site has CT or PET, for which all sites must agree on a window. Write the "
                "job again with --set data.window=LOW,HIGH; `medisent plan` suggests one."
            )
        if channels := self.session.plan.choices.get("data.channels"):
            self.session.close()
            raise SettingsError(
                "This site has several modalities of each scan, whose order all sites must agree "
                f"on. Write the job again with --set data.channels={','.join(channels.value)}."
            )
        self.trainer = self.algo.trainer
        self.trainer.begin()  # so that a folder in use is refused before the first round
        self.trainer.state.epoch_length = job["steps"]
        self.about = {key: job[key] for key in ("sites", "rounds", "share")}
        self.session.facts["federation"] = self.about | {"joined": False}
        self.private = tuple(self.trainer.learner.method.STYLE) * (job["share"] == "anatomy")

    def shared(self, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return only the weights that all sites share."""
        return {
            name: torch.as_tensor(value).detach().cpu().contiguous().clone()
            for name, value in weights.items()
            if not any(name == part or name.startswith(f"{part}.") for part in self.private)
        }

    def train(self, common: Mapping[str, Any]) -> dict[str, Tensor]:
        """Train one round, starting from the shared weights."""
        start = self.shared(common or self.trainer.network.state_dict())
        self.algo.train(ExchangeObject(weights=start))
        return self.shared(self.algo.get_weights().weights)

    def finish(self, common: Mapping[str, Any]) -> dict[str, Tensor]:
        """Save the final shared weights, with the site's private weights, as the run's model."""
        self.session.facts["federation"] = self.about | {"joined": True}
        self.trainer.adopt(self.shared(common))
        self.session.conclude(self.trainer.record)
        self.session.close()
        return self.shared(common)


def serve(job: Mapping[str, Any]) -> None:
    """Answer FLARE's tasks. One more than there are rounds hands out the last average."""
    import nvflare.client as flare

    flare.init()
    if HOME not in os.environ:
        raise SettingsError(f"{HOME} is not set. Name the folder with this site's manifest.csv.")
    home = Path(os.environ[HOME].replace("{site}", flare.get_site_name())).expanduser()
    try:
        (home / REFUSAL).unlink(missing_ok=True)
        site = Site(job, home)
        while flare.is_running() and (task := flare.receive()) is not None:
            work = site.train if task.current_round < job["rounds"] else site.finish
            # Sites count alike, whatever their size, as domains should.
            flare.send(flare.FLModel(params=work(task.params or {})))
    except MedisentError as error:
        write_text(home / REFUSAL, f"{error}\n")
        raise RuntimeError(
            f"This site stopped with an error. The file {REFUSAL} at the site gives the cause."
        ) from None
