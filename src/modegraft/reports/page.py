"""A self-contained HTML page of figures and tables."""

import base64
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from jinja2 import Environment, PackageLoader
from matplotlib.animation import Animation
from matplotlib.figure import Figure
from pandas import DataFrame, option_context

from modegraft.errors import InputError
from modegraft.reports.figures import SIZE, any_script


@dataclass(frozen=True)
class Section:
    """A heading, a paragraph, figures, and tables by their captions, and a footnote."""

    title: str
    text: str
    figures: Sequence[Figure | Animation]
    tables: Mapping[str, DataFrame]
    footnote: str = ""


def write_report(path: str | os.PathLike[str], title: str, sections: Sequence[Section]) -> None:
    """Write the page. It refers to no other file, and all text in it is escaped."""
    environment = Environment(loader=PackageLoader("modegraft", "reports"), autoescape=True)
    environment.filters |= {"image": _image, "table": table_html}
    with any_script():
        page = environment.get_template("page.html").render(title=title, sections=sections)
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Pass a file's path."
        ) from error


def table_html(table: DataFrame) -> str:
    """A table whose text is escaped."""
    # Spaces let a long heading wrap.
    table = table.rename(columns=lambda name: str(name).replace("_", " "))
    with option_context("display.max_colwidth", None):
        return table.to_html(border=0, float_format="{:.3g}".format)


def _image(figure: Figure | Animation) -> dict[str, object]:
    """The attributes of an ``img`` that holds the picture itself."""
    if isinstance(figure, Figure):
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=150)
        caption = figure.get_suptitle() or figure.axes[0].get_title()
        kind, content, width = "png", image.getvalue(), figure.get_figwidth()
    else:
        with TemporaryDirectory() as folder:
            figure.save(path := Path(folder, "mode.gif"), writer="pillow", dpi=100)
            kind, content, width, caption = "gif", path.read_bytes(), SIZE[0], "Animation"
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return {"alt": caption, "width": int(100 * width), "src": source}
