"""Read the signature of a function that someone else wrote."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Works also where an annotation names what is imported for type checkers alone."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
