"""The worker process: it loads a runner, then runs the engine loop until the gateway leaves."""

import gc
import logging
import os
import pkgutil
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace

from tokenport_adapters._common.child_process import Channel
from tokenport_adapters._common.frozen_imports import frozen_imports
from tokenport_adapters._common.grammar_matcher import GrammarVocabulary, VocabularyPieces
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.drafts.draft_loader import load_speculator
from tokenport_adapters.local.runner import LoadedModel, Loader
from tokenport_adapters.local.sampling.logits_processors import import_processors
from tokenport_adapters.local.worker.embedding_scheduler import EmbeddingScheduler
from tokenport_adapters.local.worker.ipc import (
    AddLora,
    Answer,
    ClearShared,
    Command,
    ControlCommand,
    Done,
    Load,
    Loaded,
    Refused,
    Report,
    SequenceError,
    Submit,
)
from tokenport_adapters.local.worker.scheduler import Scheduler
from tokenport_adapters.local.worker.sequence import SamplingResources
from tokenport_adapters.local.worker.shared_fields import SharedFields
from tokenport_adapters.local.worker.weight_files import FileWatch, fingerprint
from tokenport_adapters.updates import changed_error

_LONGEST_CAUSE = 1000
_STALLED_SECONDS = 0.02


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s worker: %(message)s")
    # NVIDIA's libraries would multiply float32 in TF32, which has 10 bits of mantissa.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    # A tiny temperature overflows to -inf on purpose.
    np.seterr(over="ignore")
    channel = Channel.to_parent()
    inbox: SimpleQueue[list[Command]] = SimpleQueue()
    Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    with suppress(ConnectionError):
        Worker(channel).run(inbox)


def _listen(channel: Channel, inbox: SimpleQueue[list[Command]]) -> None:
    """Queue the gateway's commands, and exit the process when the gateway leaves.

    This has a thread of its own, so that the worker exits even during a load.
    """
    try:
        while True:
            inbox.put(channel.receive(list[Command]))
    except ConnectionError:
        pass
    except Exception:
        logging.exception("a command could not be read")
    os._exit(0)


def _give_up(reason: str) -> NoReturn:
    """Exit at once, so that the gateway moves the sequences and starts another worker."""
    logging.error("%s; this worker stops", reason)
    os._exit(1)


def _cause(error: Exception) -> str:
    cause = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
    return " ".join(cause.split())[:_LONGEST_CAUSE]


@cache
def _import_loader(path: str) -> Loader:
    with frozen_imports():
        loader: Loader = pkgutil.resolve_name(path)
        return loader


class Worker:
    """The engine loop: it handles the gateway's commands, then runs one scheduler step."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._model: LoadedModel[Any] | None = None
        self._watch: FileWatch | None = None
        self._shared = SharedFields()
        self._scheduler: Scheduler | EmbeddingScheduler | None = None
        self._resources = SamplingResources()

    def run(self, inbox: SimpleQueue[list[Command]]) -> None:
        while True:
            commands = self._wait_for_commands(inbox)
            while not inbox.empty():
                commands += inbox.get()
            for command in commands:
                self._handle(command)
            if self._scheduler:
                self._scheduler.step()

    def _wait_for_commands(self, inbox: SimpleQueue[list[Command]]) -> list[Command]:
        if not (self._scheduler and self._scheduler.busy):
            return inbox.get()
        if isinstance(self._scheduler, Scheduler) and self._scheduler.is_stalled:
            with suppress(Empty):
                return inbox.get(timeout=_STALLED_SECONDS)
        return []

    def _handle(self, command: Command) -> None:
        if isinstance(command, ControlCommand):
            self._channel.send(self._apply_control(command))
        elif isinstance(command, VocabularyPieces):
            self._resources.grammar_vocabulary = GrammarVocabulary(command)
        elif isinstance(command, ClearShared):
            self._shared.clear()
        elif isinstance(command, Submit):
            job = self._shared.unpack(command)
            if self._scheduler:
                self._scheduler.submit(command.key, job)
        elif self._scheduler:
            self._scheduler.cancel(command.key)

    def _apply_control(self, command: ControlCommand) -> Answer:
        try:
            if isinstance(command, Load):
                return self._load(command)
            assert self._model and isinstance(self._scheduler, Scheduler)
            self._scheduler.use_lora("")
            if isinstance(command, AddLora):
                self._model.runner.loras.add(command.key, command.path)
            else:
                self._model.runner.loras.remove(command.key)
        except Exception as error:
            self._check_device()
            return Refused(_cause(error))
        return Done()

    def _load(self, load: Load) -> Loaded:
        """Load a model. The old weights are freed first, since a GPU seldom has room for both."""
        self._model = self._scheduler = self._watch = None
        gc.collect()
        self._resources.processors = import_processors(load.spec.logits_processors)
        loader = _import_loader(load.loader)
        spec, files = loader.locate(load.spec)
        watch, found = FileWatch(spec.source, files), fingerprint(files)
        if load.fingerprint not in (None, found):
            raise changed_error(spec.source)
        model: LoadedModel[Any] = loader.load(spec)
        watch.check()
        self._model, self._watch, runner = model, watch if model.reads_files else None, model.runner
        if spec.task == "embed":
            self._scheduler = EmbeddingScheduler(runner, self._send_report)
        else:
            speculator = load_speculator(loader, spec, runner)
            self._scheduler = Scheduler(runner, self._send_report, self._resources, speculator)
        info = replace(runner.info, weight_version=load.version, cache_slots=runner.capacity.slots)
        reload, sizes = replace(load, spec=spec, fingerprint=found), runner.capacity
        return Loaded(info, sizes.cache_tokens, reload, sizes.snapshots, sizes.snapshot_bytes)

    def _send_report(self, report: Report) -> None:
        """Send the scheduler's outputs, unless the weights changed or the device failed."""
        if report and self._watch:
            try:
                self._watch.check()
            except LoadError as error:
                _give_up(f"{error} while it read them")
        # A GPU runs ahead, so its fault can surface anywhere, and seem to be one sequence's own.
        if any(isinstance(item, SequenceError) for _, item in report):
            self._check_device()
        self._channel.send(report)

    def _check_device(self) -> None:
        try:
            if self._model:
                self._model.check_device()
        except Exception as error:
            _give_up(f"the device has failed ({_cause(error)})")


if __name__ == "__main__":
    main()
