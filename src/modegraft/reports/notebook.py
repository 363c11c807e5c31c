"""How a model shows itself in a notebook."""

from html import escape

from modegraft.model import ModalModel
from modegraft.reports.page import table_html
from modegraft.reports.tables import footnote, readable


def summary(model: ModalModel) -> str:
    """What was found, and which form was chosen, in a few sentences."""
    modes = model.modes()
    host = "" if model.host is None else f", with {type(model.host).__name__} as host"
    found = (
        f"{len(modes)} mode{'s' * (len(modes) != 1)}, {modes.trusted.sum()} trusted, in frames of "
        f"shape {tuple(model.basis.frame)}{host}."
    )
    return f"{found if len(modes) else 'No mode stands out from the noise.'} {model.choice}"


def model_html(model: ModalModel) -> str:
    """The summary and the modal table."""
    modes = model.modes()
    table = f"{table_html(readable(modes))}<p>{escape(footnote(modes))}</p>" if len(modes) else ""
    return f"<div><p><b>ModalModel</b>: {escape(summary(model))}</p>{table}</div>"
