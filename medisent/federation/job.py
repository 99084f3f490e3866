"""The FLARE job: settings that all sites agree on, federated averaging, and a script for sites."""

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from pprint import pformat
from typing import Any, Literal

from pydantic import Field

from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.catalogue.bundles import find_bundle, read_recipe
from medisent.catalogue.settings import nest
from medisent.data.manifests.manifest import Row
from medisent.errors import SettingsError, require_extra
from medisent.io.atomic import make_folder, write_text
from medisent.io.volume import PathLike
from medisent.runs.preparation import Request
from medisent.settings import Count, Section, check_section

#: Sites would each infer their own, and their networks would then not mean the same.
AGREED = ("classes", "spacing_mm", "patch_size")
#: Sites must agree on these too. With no manifest to plan from, they take their defaults.
ASSUMED: dict[str, tuple[str, ...]] = {
    "model": ("spatial_dims", "stem_stride", "widths"),
    "data": ("normalisation", "window"),
}
SCRIPT = "from medisent.federation.site import serve\n\nserve(\n{job}\n)\n"


class Federation(Section):
    """The keys that `--set federation.KEY=VALUE` changes."""

    rounds: Count = 20
    steps: Count = 50
    share: Literal["all", "anatomy"] = "all"
    name: str = Field("run", pattern=r"^[A-Za-z][\w-]*$")


def site_name(domain: str) -> str:
    """Return a name that FLARE accepts."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", domain)


def describe_job(
    bundle: str,
    sites: Sequence[str],
    rows: list[Row],
    recipe: PathLike | None,
    overrides: Mapping[str, Any],
    device: str,
    *,
    trust: bool = False,
) -> dict[str, Any]:
    """Return the settings sent to every site. Open settings are planned from `rows`, if given."""
    require_extra("Federated training", "federated", "nvflare")
    if len({name.casefold() for name in sites} - {"", "server"}) < max(len(sites), 2):
        raise SettingsError(
            f"A federation needs two sites or more, with different names and none called `server`, "
            f"but has {list(sites)}. Fill in the manifest's `domain` column, or correct --sites."
        )
    of_federation = {
        k.split(".", 1)[1]: v for k, v in overrides.items() if k.startswith("federation.")
    }
    plan = check_section(Federation, "federation", of_federation)
    given = nest({k: v for k, v in overrides.items() if not k.startswith("federation.")})
    if {"minutes", "steps"} & set(given.get("training", ())):
        raise SettingsError("The budget is federation.rounds times federation.steps. Set those.")
    budget = {"training": {"steps": plan.rounds * plan.steps, "validations": 1}}
    found, layers = find_bundle(bundle), (read_recipe(str(recipe)) if recipe else {}, given, budget)
    request = Request.of(found, {}, layers, trust=trust)
    settings = request.prepare(rows).settings if rows else request.settings
    names_subjects = isinstance(settings.data.labelled, list)
    if names_subjects or not isinstance(settings.model, SegmentationSettings):
        raise SettingsError(
            "A federation trains a segmenting bundle, with no list in data.labelled."
        )
    if settings.model.NEEDS_DOMAINS or settings.model.domain_adversary:
        raise SettingsError(
            "dgnet and model.domain_adversary need two domains, and a site is one."
            " Choose another bundle, or turn that off."
        )
    if missing := [key for key in AGREED if getattr(settings.data, key) is None]:
        raise SettingsError(
            f"All sites must agree on data.{missing[0]}. Set it, or give a manifest of such scans."
        )
    if plan.share == "anatomy" and not settings.build().STYLE:
        raise SettingsError(f"{bundle} has no style networks to keep. Set federation.share=all.")
    values = settings.values()
    if not rows:
        for section, keys in ASSUMED.items():
            keys = keys[:1] if values[section].get("network") else keys  # the rest are the U-Net's
            values[section] |= {key: getattr(getattr(settings, section), key) for key in keys}
        if settings.data.is_open("normalisation") and not settings.data.is_open("window"):
            values["data"]["normalisation"] = "window"
    about = {"bundle": bundle, "sites": len(sites), "device": device}
    about["assumes_no_units"] = all(map(settings.data.is_open, ASSUMED["data"]))
    return about | plan.model_dump() | {"settings": values}


def write_job(job: Mapping[str, Any], sites: Sequence[str], folder: Path) -> None:
    """Write the folder that FLARE's simulator runs, or that its administrator submits."""
    from nvflare.app_common.workflows.fedavg import FedAvg
    from nvflare.job_config.api import FedJob
    from nvflare.job_config.script_runner import ScriptRunner

    made = FedJob(job["name"], min_clients=len(sites), mandatory_clients=list(sites))
    made.to_server(FedAvg(num_clients=len(sites), num_rounds=job["rounds"] + 1, persistor_id=""))
    make_folder(folder.parent)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        with chdir(scratch):  # FLARE would copy an absolute path into the job
            write_text(script := Path("medisent_site.py"), SCRIPT.format(job=pformat(job)))
            made.to_clients(ScriptRunner(str(script)))
            made.export_job("jobs")
        shutil.rmtree(folder, ignore_errors=True)
        Path(scratch, "jobs", job["name"]).rename(folder)
