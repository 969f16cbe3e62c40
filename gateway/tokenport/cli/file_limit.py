"""The process's limit on open files."""

import resource
from contextlib import suppress


def allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024, since each stream takes two."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
