"""The package's error and warning types, and checks of plain options."""

from importlib.util import find_spec
from numbers import Integral

MAX_NUMBERS = 2**32


class InputError(ValueError):
    """Bad input. The message says what was received, what was expected and the fix."""


class ModegraftWarning(RuntimeWarning):
    """Not a ``UserWarning``, because importing neuraloperator mutes repeats of those."""


def check_count(name: str, value: object, minimum: int = 1, maximum: int = 2**63 - 1) -> int:
    """Return ``value`` as an int, or raise if it is not a whole number within the limits."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}. Pass a whole number of at least {minimum}.")
    if int(value) > maximum:
        raise InputError(f"{name} is {value}, and the limit is {maximum:,}. Pass a smaller number.")
    return int(value)


def check_size(what: str, count: int, fix: str, limit: int = MAX_NUMBERS) -> None:
    """Raise, before any memory is asked for, if ``what`` would hold too many numbers."""
    if count > limit:
        raise InputError(f"{what} would hold {count:,} numbers, and the limit is {limit:,}. {fix}")


def check_installed(purpose: str, extra: str, *modules: str) -> None:
    """Raise, naming the command that installs ``extra``, unless all ``modules`` are there."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise InputError(
            f'{purpose} needs {" and ".join(missing)}. Run: pip install "modegraft[{extra}]"'
        )
