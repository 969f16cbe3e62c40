"""The child process of a local engine: loads a runner, then schedules until the gateway leaves."""

import logging
import os
import pkgutil
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

import numpy as np

from tokenport_adapters.child import Channel
from tokenport_adapters.errors import LoadError
from tokenport_adapters.guide import Lexicon
from tokenport_adapters.local.embedder import EmbeddingScheduler
from tokenport_adapters.local.messages import Cancel, Command, Load, Loaded, LoadFailed, Submit
from tokenport_adapters.local.scheduler import Scheduler


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s worker: %(message)s")
    # A tiny temperature overflows to -inf on purpose.
    np.seterr(over="ignore")
    channel = Channel.to_parent()
    load: Load = channel.receive(Load)
    inbox: SimpleQueue[list[Command]] = SimpleQueue()
    Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    try:
        runner = pkgutil.resolve_name(load.loader)(load.spec)
    except Exception as error:
        cause = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        channel.send(LoadFailed(" ".join(cause.split())))
        return
    channel.send(Loaded(runner.info))
    with suppress(ConnectionError):
        kind = EmbeddingScheduler if load.spec.task == "embed" else Scheduler
        _schedule(kind(runner, channel.send), inbox)


def _listen(channel: Channel, inbox: SimpleQueue[list[Command]]) -> None:
    """Runs beside the model, so that the worker ends with the gateway even during a load."""
    try:
        while True:
            inbox.put(channel.receive(list[Command]))
    except ConnectionError:
        pass
    except Exception:
        logging.exception("a command could not be read")
    os._exit(0)


def _schedule(scheduler: Scheduler | EmbeddingScheduler, inbox: SimpleQueue[list[Command]]) -> None:
    while True:
        commands = [] if scheduler.busy else inbox.get()
        while not inbox.empty():
            commands += inbox.get()
        for command in commands:
            if isinstance(command, Submit):
                scheduler.submit(command.key, command.job)
            elif isinstance(command, Cancel):
                scheduler.cancel(command.key)
            elif isinstance(scheduler, Scheduler):
                scheduler.lexicon = Lexicon(command)
        scheduler.step()


if __name__ == "__main__":
    main()
