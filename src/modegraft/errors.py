"""The package's error and warning types, and checks of plain options."""

from numbers import Integral


class InputError(ValueError):
    """Bad input. The message says what was received, what was expected and the fix."""


class ModegraftWarning(RuntimeWarning):
    """Not a ``UserWarning``, because importing neuraloperator mutes repeats of those."""


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int, or raise if it is not a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}. Pass a whole number of at least {minimum}.")
    return int(value)
