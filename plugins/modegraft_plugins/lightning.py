"""Lightning's callback entry point, which reads the ``MODEGRAFT`` variable."""

import os
from typing import Any


def callbacks() -> list[Any]:
    """The callbacks to add. Every ``Trainer()`` calls this, so unset it imports nothing."""
    setting = os.environ.get("MODEGRAFT", "").strip()
    if not setting:
        return []
    from modegraft.training.callback import EnvironmentCallback

    return [EnvironmentCallback(setting)]
