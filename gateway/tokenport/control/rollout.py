"""Rolling weight updates: one replica at a time loads a checkpoint, while the others serve."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Literal

from tokenport.control.desired_state import Checkpoint, DesiredState
from tokenport.control.lora_loading import load_missing_loras
from tokenport.control.preflight import check_for, check_for_all
from tokenport.errors import ApiError
from tokenport.routing.pool import Pool
from tokenport.routing.replicas.backoff import may_pass
from tokenport.routing.replicas.replica import INITIAL_VERSION, Replica
from tokenport.routing.replicas.update_state import UpdateMiss
from tokenport_adapters.errors import EngineError, JobNotStarted, LoadError
from tokenport_adapters.updates import Files

log = logging.getLogger(__name__)

_STALE = "its file has not changed, though the others' have. Was it converted again?"


@dataclass(frozen=True, slots=True)
class UpdateOutcome:
    """How a weight update ended on one replica."""

    result: Literal["updated", "unchanged", "pending", "failed"]
    reason: str | None = None
    seconds: float = 0.0
    miss: UpdateMiss | None = None

    @classmethod
    def from_error(cls, replica: Replica, error: Exception, seconds: float = 0) -> "UpdateOutcome":
        if isinstance(error, JobNotStarted):
            return cls("pending", str(error), seconds, "unreached")
        if may_pass(error, replica.engine):
            return cls("pending", str(error), seconds, "interrupted")
        return cls("failed", str(error), seconds, "refused")

    @property
    def succeeded(self) -> bool:
        return self.result in ("updated", "unchanged")


async def roll_out(
    pool: Pool, desired: DesiredState, checkpoint: Checkpoint, begin: Callable[[], Awaitable[None]]
) -> dict[Replica, UpdateOutcome]:
    """Update every replica. If none takes it, raise `ApiError` and keep the old version.

    `begin` is awaited once the update is found sound, before any replica is touched.
    """
    try:
        found = await check_for_all(pool.replicas, checkpoint)
    except LoadError as error:
        raise ApiError(f"No replica was touched: {error}.", code="invalid_weights") from error
    is_repeat, version = _is_repeat(pool, desired.checkpoint, checkpoint), checkpoint.version
    await begin()
    outcomes: dict[Replica, UpdateOutcome] = {}
    for replica, files in found.items():
        if is_repeat and replica.alive and replica.is_current and replica.weight_version == version:
            outcomes[replica] = UpdateOutcome("unchanged")
        elif isinstance(files, Files):
            outcomes[replica] = await _update(pool, desired, replica, files, version)
        else:
            outcomes[replica] = UpdateOutcome.from_error(replica, files)
    if not any(outcome.succeeded for outcome in outcomes.values()):
        raise _all_failed(outcomes, tried=any(isinstance(each, Files) for each in found.values()))
    stale = [] if is_repeat else _stale_files(pool, desired.checkpoint, checkpoint)
    desired.checkpoint = checkpoint
    for replica, outcome in outcomes.items():
        if outcome.succeeded and found[replica] in stale:
            log.warning("%s: '%s': %s", pool.model, replica.name, _STALE)
            outcomes[replica] = replace(outcome, reason=_STALE)
        _record(pool, replica, outcome, is_retry=False)
    return outcomes


async def catch_up(pool: Pool, desired: DesiredState, replica: Replica) -> None:
    """Update a replica that was down during the last rollout, has restarted since, or is new."""
    checkpoint = desired.checkpoint
    assert checkpoint
    _record(pool, replica, await _try_update(pool, desired, replica, checkpoint), is_retry=True)


async def adopt(
    pool: Pool,
    desired: DesiredState,
    checkpoint: Checkpoint,
    needs_no_update: Callable[[Replica], bool],
) -> None:
    """Roll out an update that is already in force. A replica that fails it is left out."""
    outcomes: dict[Replica, UpdateOutcome] = {}
    for replica in pool.replicas:
        if needs_no_update(replica):
            outcome = UpdateOutcome("unchanged")
        else:
            outcome = await _try_update(pool, desired, replica, checkpoint)
        # Under a version that is used again, its old weights must not pass for the new.
        is_mistakable = not outcome.succeeded and replica.weight_version == checkpoint.version
        outcomes[replica] = replace(outcome, miss="interrupted") if is_mistakable else outcome
    desired.checkpoint = checkpoint
    for replica, outcome in outcomes.items():
        _record(pool, replica, outcome, is_retry=False)


def has_same_files(current: Checkpoint, new: Checkpoint) -> bool:
    is_same = all(current.files.get(path, files) == files for path, files in new.files.items())
    return is_same and current.sources == new.sources


async def _try_update(
    pool: Pool, desired: DesiredState, replica: Replica, checkpoint: Checkpoint
) -> UpdateOutcome:
    try:
        files = await check_for(replica, checkpoint)
    except (LoadError, EngineError) as error:
        return UpdateOutcome.from_error(replica, error)
    return await _update(pool, desired, replica, files, checkpoint.version)


def _stale_files(pool: Pool, current: Checkpoint | None, new: Checkpoint) -> list[Files]:
    """Return the files of an update that were already being served, if others are new."""
    earlier = current.files.values() if current else [each.initial_files for each in pool.groups]
    given = [files for files in new.files.values() if files.stamp]
    old = [files for files in given if files in earlier]
    return old if len(old) < len(given) else []


def _is_repeat(pool: Pool, current: Checkpoint | None, new: Checkpoint) -> bool:
    """Tell whether an update repeats the last. Raise if its version names other weights."""
    if new.version != (current.version if current else INITIAL_VERSION):
        # A replica that was left behind with this version would come back, with other weights.
        left_behind = (each for each in pool.replicas if each.update.miss == "refused")
        if any(each.weight_version == new.version for each in left_behind):
            raise _version_in_use(new)
        return False
    if current is None or any(
        current.files.get(path, files) != files for path, files in new.files.items()
    ):
        raise _version_in_use(new)
    for replica in pool.replicas:
        sources = {each.sources.for_labels(replica.labels) for each in (current, new)}
        if replica.weight_version == new.version and len(sources) > 1:
            raise _version_in_use(new)
    return True


async def _update(
    pool: Pool, desired: DesiredState, replica: Replica, files: Files, version: str
) -> UpdateOutcome:
    began = monotonic()
    try:
        await replica.update_weights(
            files,
            version,
            pool.limits.drain_timeout,
            then=lambda: load_missing_loras(replica, desired.loras.values()),
        )
    except (LoadError, EngineError, OSError) as error:
        return UpdateOutcome.from_error(replica, error, monotonic() - began)
    log.info("%s: '%s' now serves version %r", pool.model, replica.name, version)
    return UpdateOutcome("updated", seconds=monotonic() - began)


def _record(pool: Pool, replica: Replica, outcome: UpdateOutcome, is_retry: bool) -> None:
    replica.update.record(outcome.miss, is_retry)
    if not outcome.succeeded:
        log.warning("%s: '%s' is left out: %s", pool.model, replica.name, outcome.reason)


def _version_in_use(checkpoint: Checkpoint) -> ApiError:
    what = "the first weights" if checkpoint.version == INITIAL_VERSION else "other weights"
    message = f"Version '{checkpoint.version}' already names {what}. Give these another version."
    return ApiError(message, "version", code="version_in_use", status=409)


def _all_failed(outcomes: dict[Replica, UpdateOutcome], tried: bool) -> ApiError:
    why = "; ".join(f"'{replica.name}': {outcome.reason}" for replica, outcome in outcomes.items())
    message = f"No replica took the update, so the old version stays. {why or 'There is none'}."
    if tried or any(outcome.result == "pending" for outcome in outcomes.values()):
        return ApiError(message, code="update_failed", status=502)
    return ApiError(message, code="invalid_weights")
