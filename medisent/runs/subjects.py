"""The subjects that a run has seen, stored as salted hashes so that its folder names nobody."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan
from medisent.io.names import name_key
from medisent.runs import folder as runs

Role = Literal["training", "validation"]
ROLES: tuple[Role, ...] = ("training", "validation")


def salted(salt: str, *texts: str) -> str:
    """Return a hash that ignores how the texts were typed."""
    return hashlib.sha256(json.dumps([salt, *map(name_key, texts)]).encode()).hexdigest()[:16]


class Cohort(NamedTuple):
    """The hashes of one training's subjects, each with its domain, and of their scans' voxels."""

    salt: str
    training: list[str]
    validation: list[str]

    @classmethod
    def of(cls, plan: Plan) -> "Cohort":
        """Hash a training's subjects and scans, salted with the hash of all its data."""

        def hashes(rows: Sequence[Row]) -> list[str]:
            scans = {digest for row in rows for digest in plan.facts[row.case].image_digest.split()}
            people = {salted(plan.digest, row.subject, row.domain) for row in rows}
            return sorted(people | {salted(plan.digest, digest) for digest in scans})

        return cls(plan.digest, hashes([*plan.training, *plan.unread]), hashes(plan.validation))

    def holds(self, role: Role, row: Row, scans: Iterable[str]) -> bool:
        """Return whether the cohort has the row's subject, or a scan with a given hash."""
        marks = {salted(self.salt, row.subject, row.domain), *(salted(self.salt, s) for s in scans)}
        return not marks.isdisjoint(getattr(self, role))


def read_cohorts(run: Path) -> list[Cohort]:
    """Return the cohorts of a run and of the runs that it was fine-tuned from."""
    provenance = runs.read_provenance(run)
    if "cohorts" in provenance:
        return [Cohort(**cohort) for cohort in provenance["cohorts"]]
    if not (run / runs.STATE).exists():
        return []
    return [_from_ids(runs.read_run_file(run / runs.STATE), provenance.get("domains", []))]


def _from_ids(state: Mapping[str, Any], domains: Sequence[str]) -> Cohort:
    """Return the cohort of a run of release 0.1.0, whose state lists plain ids with no domain."""
    training, validation = (
        [
            salted("", subject, domain)
            for subject in state.get(key, ())
            for domain in domains or [""]
        ]
        for key in ("labelled_subjects", "validation_subjects")
    )
    return Cohort("", training, validation)
