"""An engine that runs no model, for the gateway's own logic, for faults and for load.

It is added as a third party's would be, through an entry point.
"""

import asyncio
import socket
import threading
from contextlib import contextmanager, nullcontext
from itertools import count

from pydantic import BaseModel

from tests.support.http import Client, wait_until
from tests.support.parts import SMOL, hub_model
from tokenport.app import create_server
from tokenport.config import parse_config
from tokenport.generation.catalog import Catalog
from tokenport_adapters.capabilities import CAPABILITIES
from tokenport_adapters.protocol import EngineInfo, Logprob, Status, Step
from tokenport_adapters.registry import Adapter


class Options(BaseModel):
    lacks: list[str] = []
    context_length: int = 256
    local: bool = False
    vocab_size: int = 49152


def entry(token, top):
    return Logprob(
        -0.5, 1, [(token, -0.5), *((100 + rank, -1.0 - rank) for rank in range(20))][:top]
    )


class ScriptedEngine:
    """Counts up from id 1000, unless a test sets `script` to a generator of its own."""

    def __init__(self, spec):
        options = Options(**spec.options)
        self.local = options.local
        self.capabilities = CAPABILITIES - set(options.lacks)
        self.info = EngineInfo(options.context_length, options.vocab_size, "none")
        self.reset()

    def reset(self):
        self.status, self.jobs, self.open, self.script = Status("ready"), [], 0, self.count_up

    async def start(self, codec):
        pass

    def out_of_range(self, job):
        return {}

    async def close(self):
        pass

    async def generate(self, job):
        self.jobs.append(job)
        self.open += 1
        try:
            async for step in self.script(job):
                yield step
        finally:
            self.open -= 1

    async def count_up(self, job):
        if scoring := job.scoring:
            scores = tuple(entry(token, scoring.top) for token in job.prompt[scoring.start :])
            yield Step(scores=scores, next=entry(7, scoring.next).top or None)
        for token in count(1000):
            if token - 1000 == job.max_tokens:
                break
            logprobs = () if job.logprobs is None else (entry(token, job.logprobs),)
            yield Step((token,), logprobs)
        yield Step(finish="length")


ADAPTER = Adapter(ScriptedEngine, Options)


def register(folder):
    """Makes the folder, once it is on the path, an installed package that adds the engine."""
    metadata = folder / "scripted_engine-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: scripted-engine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[tokenport.engines]\nscripted = {__name__}:ADAPTER\n"
    )


class ScriptedGateway(Client):
    def __init__(self, url, catalog):
        super().__init__(url)
        self.pool = next(iter(catalog.models.values())).pool
        self.engines = {replica.name: replica.engine for replica in self.pool.replicas}
        self.engine = self.pool.replicas[0].engine

    def wait_until_idle(self):
        wait_until(
            lambda: not any(each.in_flight or each.engine.open for each in self.pool.replicas)
        )
        assert self.pool.queue.waiting == 0


@contextmanager
def scripted_gateway(replicas=({},), model=None, **settings):
    """The real server and SmolLM2's real tokenizer, in a thread, in front of scripted engines."""
    replicas = [{"engine": "scripted", **replica} for replica in replicas]
    entry = {"source": str(hub_model(SMOL)), "replicas": replicas, **(model or {})}
    catalog = Catalog(parse_config({"models": {"org/smol": entry}, **settings}))
    asyncio.run(catalog.load())
    server = create_server(catalog)
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield ScriptedGateway(f"http://127.0.0.1:{port}", catalog)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
            asyncio.run(catalog.close())
