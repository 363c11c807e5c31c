"""A self-contained HTML page of figures and tables."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from pandas import DataFrame


@dataclass(frozen=True)
class Section:
    """A heading, a paragraph, figures, and tables by their captions."""

    title: str
    text: str
    figures: Sequence[Figure]
    tables: Mapping[str, DataFrame]


def write_report(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Write the page. It refers to no other file, and all text in it is escaped."""
    environment = Environment(loader=PackageLoader("modegraft", "reports"), autoescape=True)
    environment.filters |= {"png": _png, "caption": _caption, "table": _table}
    page = environment.get_template("page.html").render(title=title, sections=sections)
    path.write_text(page, encoding="utf-8")


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150)
    return base64.b64encode(image.getvalue()).decode()


def _caption(figure: Figure) -> str:
    return figure.get_suptitle() or figure.axes[0].get_title()


def _table(table: DataFrame) -> str:
    # Spaces let a long heading wrap.
    table = table.rename(columns=lambda name: str(name).replace("_", " "))
    return table.to_html(border=0, float_format="{:.3g}".format)
