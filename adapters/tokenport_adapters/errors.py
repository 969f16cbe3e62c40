"""How an engine fails. Each message is written for the person who will read it."""

__all__ = ["EngineError", "EngineUnavailable", "JobNotStarted", "JobRefused", "LoadError"]


class LoadError(Exception):
    """A model cannot be served as configured. For the operator: may hold paths and addresses."""


class EngineError(Exception):
    """A sequence failed inside an engine. For the client: holds no path, address or key."""

    is_engines_fault = True
    """If not, it is no reason to keep other requests away from the engine."""


class EngineUnavailable(EngineError):
    """The engine went away. Another replica, or a later try, may succeed."""


class JobNotStarted(EngineUnavailable):
    """The engine never took the job, which therefore cannot be what harmed it."""


class JobRefused(EngineError):
    """The job itself cannot be completed, on this engine or any other."""


def no_token_left(position: int) -> JobRefused:
    return JobRefused(
        "allowed_token_ids, the bans, min_tokens and any grammar together leave no token to "
        f"choose at output position {position}"
    )
