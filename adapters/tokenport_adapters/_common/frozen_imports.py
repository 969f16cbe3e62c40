"""Keeps the garbage collector away from modules, which live to the process's end."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_imports() -> Iterator[None]:
    """Collect nothing during the block, and leave all that exists after it out of later passes.

    Collection takes a third of the time that torch needs to import, and finds nothing. A later
    pass over the modules would stall every stream.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
