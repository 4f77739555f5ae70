"""Changing state in place without leaving it half changed."""

import contextlib
from collections.abc import Callable


def completely(change: Callable[[], object]) -> None:
    """Run `change` to its end even if it is interrupted, and only then pass the interrupt on.

    `change` starts again from the top, so running a part of it twice must do no harm.
    """
    try:
        change()
    except BaseException:
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                change()
                break
        raise
