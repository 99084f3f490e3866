"""A run's plan as text: each setting that the data decide, with its value and the reason."""

import json
from collections.abc import Mapping
from typing import Any

from medisent.catalogue.bundles import find_bundle, read_recipe
from medisent.catalogue.settings import Settings, nest
from medisent.catalogue.shorthands import CHOSEN, NAMES, value_of
from medisent.data.manifests.manifest import Manifests, read_manifest
from medisent.data.planning.plan import Plan
from medisent.engine.devices import choose_device
from medisent.io.volume import PathLike
from medisent.runs.preparation import Request
from medisent.runs.tuning import bundle_or_pretrained


def preview_plan(
    name: str,
    manifest: Manifests,
    recipe: str | None,
    overrides: Mapping[str, Any],
    dataset_dir: PathLike | None,
    *,
    device: str = "auto",
    trust: bool = False,
) -> str:
    """Return the plan that training would print, and train nothing."""
    name, overrides = bundle_or_pretrained(name, overrides)
    bundle, layers = find_bundle(name), (read_recipe(recipe) if recipe else {}, nest(overrides))
    request = Request.of(bundle, {}, layers, trust=trust)
    rows = read_manifest(manifest, dataset_dir, for_training=True)
    settings, plan, _ = request.prepare(rows, choose_device(device))
    return f"Plan for {name}: {describe_plan(request.settings, settings, plan)}"


def describe_plan(given: Settings, settled: Settings, plan: Plan) -> str:
    """Return a line on the rows, and one for each choice that the bundle has a setting for."""
    labelled = sum(bool(row.label) for row in plan.training)
    classes = f" Classes: {', '.join(plan.data.classes)}." if plan.data.classes else ""
    unread = len(plan.unread)
    lines = [
        f"{len(plan.training)} scans to train on ({labelled} labelled), and "
        f"{len(plan.validation)} to validate.{classes}"
    ]
    if unread:
        lines[0] += f" {unread} more have no label, and this method does not read them."
    for setting, value, reason in plan_rows(given, settled, plan):
        lines.append(f"  {f'{setting} = {value}':42}  {reason}")
    return "\n".join(lines)


def plan_rows(given: Settings, settled: Settings, plan: Plan) -> list[tuple[str, str, str]]:
    """Return the name, the value and the reason of each planned setting that the bundle has."""
    values, rows = settled.values(), []
    for dotted, choice in plan.choices.items():
        section, key = dotted.split(".")
        if key in values[section]:
            reason = choice.reason if getattr(given, section).is_open(key) else "given"
            rows.append((dotted, _shown(values[section][key]), reason))
        elif key in NAMES.get(section, ()) and (stated := value_of(given.parts, key)) not in (
            None,
            {},
        ):
            is_planned = CHOSEN in str(stated)
            shown = _shown(choice.value if is_planned else stated)
            rows.append((dotted, shown, choice.reason if is_planned else "given"))
    return rows


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace('"', "")
