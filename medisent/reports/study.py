"""The report of a study: a comparison of its methods, with its protocol and its folds."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from medisent.io.atomic import write_text
from medisent.reports.comparison import (
    Compared,
    case_means,
    class_blocks,
    comparison_tables,
    overview_blocks,
    write_tables,
)
from medisent.reports.page import Block, write_page
from medisent.reports.typeset import Table, as_markdown

CODES = {
    "content_largest_share": "Largest channel's share",
    "content_solidity": "Neighbours in one channel",
    "content_changed_by_gamma": "Content changed by gamma",
    "content_agreement": "Content agreement across gammas",
    "content_agreement_shuffled": "Content agreement, shuffled",
    "style_moved_by_gamma": "Style moved by gamma",
    "distance_correlation": "Content-style distance correlation",
}


def write_study_report(
    folder: Path,
    name: str,
    compared: Compared,
    runs: pd.DataFrame,
    *,
    protocol: Block,
    cases: Sequence[Block],
    notices: Sequence[str],
) -> str:
    """Write `report.html` and `tables/`, and return the main table as Markdown."""
    tables = comparison_tables(compared)
    tables |= {"disentanglement": _codes(compared, runs), "protocol": protocol.table}
    write_tables(folder, tables)
    write_text(folder / "tables/methods.txt", protocol.text + "\n")
    blocks = [
        *overview_blocks(compared, tables),
        protocol,
        *_folds(compared),
        *cases,
        Block("The worst cases", table=_worst(compared)),
        *class_blocks(tables),
        Block(
            "Disentanglement",
            "Means over runs, on patches of the test scans. Content should stay when gamma goes "
            "from 0.7 to 1.5, while style should move, here by so many of its deviations. The "
            "unbiased distance correlation is 0 for independent codes. Where one channel leads in "
            "nearly every voxel, the content is solid and steady for that reason alone.",
            table=tables["disentanglement"],
        ),
    ]
    blocks = [block for block in blocks if block.figure or block.viewer or len(block.table) > 1]
    counts = {"runs": len(runs), "test scans": compared.scores["case"].nunique()}
    counts["test domains"] = compared.scores["domain"].nunique()
    write_page(folder / "report.html", f"Study: {name}", blocks, headline=counts, notices=notices)
    return as_markdown(tables["overview"])


def _codes(compared: Compared, runs: pd.DataFrame) -> Table:
    by_method = runs.reindex(columns=list(CODES)).groupby(
        [runs["method"], runs["labelled"]], sort=False
    )
    means = by_method.mean().dropna(how="all").reset_index()
    return compared.table(means, list(CODES.values()), lambda row: row[list(CODES)])


def _worst(compared: Compared) -> Table:
    worst = case_means(compared.scores).sort_values("dice").groupby("method").head(3)
    return compared.table(worst, ["Case", "Dice"], lambda row: row[["case", "dice"]])


def _folds(compared: Compared) -> list[Block]:
    """Where several folds test one domain, return each fold's mean too."""
    scores = compared.scores
    if scores.groupby("domain")["fold"].nunique().max() < 2:
        return []
    folds = scores.groupby(["method", "labelled", "domain", "fold"], sort=False)
    means = folds.agg(subjects=("subject", "nunique"), dice=("dice", "mean")).reset_index()
    table = compared.table(
        means, ["Fold", "n", "Dice"], lambda row: row[["fold", "subjects", "dice"]]
    )
    return [Block("Dice by fold", "Means over scans and classes.", table=table)]
