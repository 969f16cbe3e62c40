"""An engine that runs no model, for the gateway's own logic, for faults and for load.

It is added as a third party's would be, through an entry point.
"""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import uvloop
from msgspec.structs import replace
from pydantic import BaseModel

from tests.support.http import Client, wait_until
from tests.support.parts import SMOL, hub_model
from tokenport.app import build_app
from tokenport.config.checks import parse_config
from tokenport.server import GatewayServer
from tokenport.state import GatewayState
from tokenport_adapters.capabilities import CAPABILITIES
from tokenport_adapters.protocol import EngineInfo, Logprob, Status, Step
from tokenport_adapters.registry import Adapter
from tokenport_adapters.updates import Files

_NOT_SCRIPTED = ("logprob_token_ids", "prompt_logprob_token_ids")
_NOT_SCRIPTED += ("return_sampling_mask", "return_routed_experts")
_NOT_SCRIPTED += ("output_scores", "output_logits", "output_hidden_states", "output_attentions")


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
        self.capabilities = CAPABILITIES - {*options.lacks, *_NOT_SCRIPTED}
        self.info = EngineInfo(options.context_length, options.vocab_size, "none")
        self.loaded, self.load_error = [], None
        self.reset()

    def reset(self):
        self.status, self.jobs, self.open, self.script = Status("ready"), [], 0, self.count_up

    async def start(self, codec):
        pass

    def out_of_range(self, job):
        return {}

    async def close(self):
        pass

    async def inspect_weights(self, source):
        return Files.at(source)

    async def load_weights(self, files, version):
        assert not self.open
        if self.load_error:
            raise self.load_error
        self.loaded.append(files.path)
        self.info = replace(self.info, weight_version=version)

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
        for token in range(1000 + len(job.output), 1000 + job.max_tokens):
            logprobs = () if job.logprobs is None else (entry(token, job.logprobs),)
            yield Step((token,), logprobs)
        yield Step(finish="length")


ADAPTER = Adapter(ScriptedEngine, Options)


def playing(*items):
    """A script of steps, errors, pauses in seconds, and conditions to wait for."""

    async def script(job):
        for item in items:
            if isinstance(item, Step):
                yield item
            elif isinstance(item, Exception):
                raise item
            elif callable(item):
                while not item():
                    await asyncio.sleep(0.01)
            else:
                await asyncio.sleep(item)

    return script


TOKEN, END, FOREVER = Step((1000,)), Step(finish="length"), 3600


def register(folder):
    """Makes the folder, once it is on the path, an installed package that adds the engine."""
    metadata = folder / "scripted_engine-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: scripted-engine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[tokenport.engines]\nscripted = {__name__}:ADAPTER\n"
    )


class ScriptedGateway(Client):
    def __init__(self, url, app):
        super().__init__(url)
        self.state = app.state.gateway

    @property
    def pool(self):
        return next(iter(self.state.models.deployments.values())).pool

    @property
    def engines(self):
        return {replica.name: replica.engine for replica in self.pool.replicas}

    @property
    def engine(self):
        return self.pool.replicas[0].engine

    def wait_until_idle(self):
        replicas = self.pool.replicas
        wait_until(
            lambda: not self.pool.open_requests and not any(each.engine.open for each in replicas)
        )
        assert self.pool.waiting == 0
        assert {(each.in_flight, each.permits_held) for each in replicas} == {(0, 0)}


def scripted_config(replicas=({},), model=None, **settings):
    replicas = [{"engine": "scripted", **replica} for replica in replicas]
    entry = {"source": str(hub_model(SMOL)), "replicas": replicas, **(model or {})}
    return {"models": {"org/smol": entry}, **settings}


def scripted_gateway(*arguments, **settings):
    """The real server and SmolLM2's real tokenizer, in a thread, in front of scripted engines."""
    return in_a_thread(parse_config(scripted_config(*arguments, **settings)))


@contextmanager
def in_a_thread(config, file=None):
    state = GatewayState(config, file)
    state.logs_requests = False
    server = GatewayServer(app := build_app(state))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = thread.submit(uvloop.run, server.serve_on(listener, url))
        try:
            wait_until(lambda: serving.done() or (server.started and state.models.ready))
            if not serving.done():
                yield ScriptedGateway(url, app)
        finally:
            server.stop()
            server.stop(impatient=True)
            serving.result()
