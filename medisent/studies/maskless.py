"""Comparing the runs of a study whose methods classify or encode. The unit is the run."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medisent.errors import MedisentError
from medisent.evaluation.summary import ALL
from medisent.inference.batch import Failures, listing, noting_failure
from medisent.metrics import factors
from medisent.reports.runs import write_runs_report
from medisent.runs.folder import read_run_file
from medisent.studies.design import Design
from medisent.studies.protocol import protocol_table
from medisent.studies.results import Study, failure_notices, training_facts
from medisent.studies.schedule import RESULT, Run

logger = logging.getLogger(__name__)

KEYS = ["method", "seed", "fold", "domain"]
#: The columns that are counts, and not scores.
COUNTS = ["subjects", "slices"]


def conclude(
    design: Design, runs: Sequence[Run], folder: Path, failed: Failures, notices: Sequence[str]
) -> Study:
    """Write the tables and the report, from every run but the failed ones."""
    failures, parts, records, codes = dict(failed), [], [], {}
    baseline = design.methods[design.baseline].settings
    assert baseline is not None  # another tool's results are masks
    for run in (run for run in runs if str(run) not in failed):
        with noting_failure(str(run), failures):
            result = read_run_file(run.job(folder) / RESULT)
            summary = pd.read_csv(io.StringIO(result["summary"]), converters={"domain": str})
            keys = {"method": run.method.name, "seed": run.seed, "fold": run.fold.name}
            if "code" in summary:
                # PCA and ICA stand as methods of their own.
                names = summary.pop("code").replace("model", run.method.name)
                summary = summary.assign(**keys | {"method": names}, domain=run.fold.name)
                table = pd.read_csv(io.StringIO(result["scores"]))
                codes[run.method.name, run.fold.name, run.seed] = table.iloc[:, 4:].to_numpy()
            else:
                summary = summary[summary["domain"] != ALL].assign(**keys)
            parts.append(summary[[*KEYS, *summary.columns.drop(KEYS)]])
            records.append(keys | training_facts(result))
            failures |= {f"{run}, {case}": cause for case, cause in result["failures"].items()}
    if not parts:
        raise MedisentError(f"None of the {len(runs)} runs gave scores:\n{listing(failures)}")
    scores = pd.concat(parts, ignore_index=True).drop_duplicates(KEYS)
    if ranks := _udr(codes):
        run_keys = scores[["method", "fold", "seed"]].itertuples(index=False, name=None)
        scores["udr"] = [ranks.get(key, np.nan) for key in run_keys]
    main = str(baseline.model.STUDY_SCORE) if baseline.model.STUDY_SCORE in scores else "psnr"
    study = Study(
        scores,
        _summary(scores),
        _differences(scores, design.baseline, main),
        pd.DataFrame(records),
        failures,
    )
    study.write(folder)
    notices = [*notices, *failure_notices(failures)]
    tables = study.scores, study.summary, study.differences
    about: dict[str, Any] = {"protocol": protocol_table(design, runs, folder), "notices": notices}
    logger.info(write_runs_report(folder, design.name, *tables, main=main, **about))
    logger.info("Report: %s", folder / "report.html")
    return study


def _udr(codes: dict[tuple[str, str, int], np.ndarray]) -> dict[tuple[str, str, int], float]:
    """Rank each run against its method's other seeds. Half a mean's variance stands for its KL."""
    found: dict[tuple[str, str, int], float] = {}
    for pair in {key[:2] for key in codes}:
        of_seeds = {key: value for key, value in codes.items() if key[:2] == pair}
        if len(of_seeds) > 1 and len(set(map(len, of_seeds.values()))) == 1:
            with noting_failure("", {}):  # too few views
                ranks = factors.udr(
                    [*of_seeds.values()], kls=[v.var(0) / 2 for v in of_seeds.values()]
                )
                found |= dict(zip(of_seeds, ranks.tolist(), strict=True))
    return found


def _by_seed(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each seed's means over folds, and as the domain `all` its means over domains."""
    measures = scores.columns.drop([*KEYS, *COUNTS], errors="ignore")
    each = scores.groupby(["method", "seed", "domain"], sort=False)[measures].mean()
    seeds, count = each.groupby(["method", "seed"], sort=False), scores["domain"].nunique()
    whole = seeds.mean().where(seeds.count() == count).assign(domain=ALL).reset_index()
    return pd.concat([whole, each.reset_index()]) if count > 1 else whole


def _summary(scores: pd.DataFrame) -> pd.DataFrame:
    groups = _by_seed(scores).drop(columns="seed").groupby(["method", "domain"], sort=False)
    table = groups.mean().join(groups.std().add_suffix("_sd"))
    return pd.concat([groups.size().rename("seeds"), table], axis=1).reset_index()


def _differences(scores: pd.DataFrame, baseline: str, main: str) -> pd.DataFrame:
    table = _by_seed(scores)
    base = table.loc[table["method"] == baseline, ["seed", "domain", main]]
    pairs = table[table["method"] != baseline].merge(
        base, on=["seed", "domain"], suffixes=("", "_base")
    )
    gains = (pairs[main] - pairs[f"{main}_base"]).groupby(
        [pairs["method"], pairs["domain"]], sort=False
    )
    found = gains.agg(seeds="count", difference="mean", low="min", high="max")
    return found.reset_index().assign(baseline=baseline, score=main)
