"""A report as one HTML file that needs no network."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from medisent.io.atomic import write_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from medisent.reports.viewer import Viewer


class Block(NamedTuple):
    """One part of a page. All text is escaped. A table's first row is its header.

    Attributes:
        sortable: Whether the table sorts by any column. Its rows then hold `Cell`s.
    """

    title: str
    text: str = ""
    figure: "Figure | None" = None
    table: Sequence[Sequence[Any]] = ()
    viewer: "Viewer | None" = None
    sortable: bool = False


class Cell(NamedTuple):
    """One cell of a sortable table.

    Attributes:
        value: What the cell sorts by, if not by its text.
        link: A page, relative to this one.
        picture: A data URL, shown in place of the text.
        hint: Shown under the pointer.
    """

    text: str = ""
    value: float | None = None
    link: str = ""
    picture: str = ""
    hint: str = ""
    is_number: bool = False

    @classmethod
    def number(cls, value: float | None, decimals: int) -> "Cell":
        """Return the cell of a number, which is empty for None and NaN."""
        if value is None or math.isnan(value):
            return cls(is_number=True)
        return cls(f"{value:.{decimals}f}", float(value), is_number=True)


def shown(value: Any) -> str:
    """Return a table cell's text."""
    if not isinstance(value, float):
        return "n/a" if value is None else str(value)
    return "n/a" if math.isnan(value) else f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"


def as_rows(table: "pd.DataFrame") -> list[list[Any]]:
    """Return a data frame as the rows of a `Block`'s table, with the header first."""
    header = [str(name).replace("_", " ") for name in table.columns]
    return [header, *map(list, table.itertuples(index=False))]


def _data_url(figure: "Figure") -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def fill(template: str, /, *packages: str | None, **values: Any) -> str:
    """Fill in one of `templates/`, of these packages or of this one, escaping the values."""
    return (
        _environment(*filter(None, (*packages, __package__))).get_template(template).render(values)
    )


@cache
def _environment(*packages: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(list(map(jinja2.PackageLoader, packages))),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(shown=shown, data_url=_data_url)
    environment.globals.update(has_viewer=False, links=None)
    return environment


def is_page(path: Path) -> bool:
    """Return whether there is a file that `write_page` wrote."""
    return path.is_file() and b"<footer>Made with medisent." in path.read_bytes()


def write_page(
    path: Path,
    title: str,
    blocks: Sequence[Block],
    *,
    headline: dict[str, Any],
    notices: Sequence[str] = (),
    links: Mapping[str, str] | None = None,
) -> None:
    """Write an HTML page with links, notices, headline figures, and then the blocks."""
    values = {"title": title, "blocks": blocks, "headline": headline, "notices": notices}
    write_text(
        path, fill("page.html", links=links, has_viewer=any(b.viewer for b in blocks), **values)
    )
