"""Settings of the whole process, which more than one command needs."""

import gc
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def frozen_imports() -> Iterator[None]:
    """Keep what the block imports from the garbage collector.

    Modules live to the end, and a pass over them would stall every stream.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024, since each stream takes two."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
