"""Other gateways, each in an environment of its own, in front of one engine."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from tests.support.engines.servers import new_environment, running
from tests.support.gateway import TOKENPORT, free_port
from tests.support.parts import ROOT, SMOL, cached, fetch, hub_model

LITELLM, SMG = "1.108.1", "1.13.0"
KEY = f"sk-{secrets.token_hex(16)}"
_LIMITS = {"requests_per_minute": 10**9, "tokens_per_minute": 10**12, "max_concurrency": 10**5}


@dataclass(frozen=True)
class Started:
    url: str
    pid: int
    seconds_to_ready: float


def _program(name, requirement):
    def install(folder):
        fetch(name, new_environment(folder), "-m", "pip", "install", requirement)

    return cached(f"{name}-{requirement.partition('==')[2]}", install) / "bin" / name


def litellm_program():
    return _program("litellm", f"litellm[proxy]=={LITELLM}")


def smg_program():
    return _program("smg", f"smg=={SMG}")


@contextmanager
def _started(command, ready_path, config=None, variables=None):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with TemporaryDirectory() as folder:
        if config:
            (file := Path(folder, "config.yaml")).write_text(json.dumps(config))
            command = [*command, "--config", file]
        command, began = [*command, "--host", "127.0.0.1", "--port", port], perf_counter()
        with running(command, url + ready_path, variables) as process:
            yield Started(url, process.pid, perf_counter() - began)


def tokenport(engine_url, more=None, workers=1, **settings):
    """With all that a fleet has: a key with limits, and two replicas to route and fail over to.

    `more` are further models, each a name with its engine's URL.
    """
    models = {
        model: {
            "source": str(hub_model(SMOL)),
            "replicas": [{"name": name, "engine": "vllm", "url": url} for name in "ab"],
        }
        for model, url in {"smol": engine_url, **(more or {})}.items()
    }
    config = {"models": models, "api_keys": [{"name": "bench", "key": KEY, **_LIMITS}], **settings}
    return _started([*TOKENPORT, "serve", "--workers", workers], "/ready", config)


def litellm(engine_url):
    target = {"model": "hosted_vllm/smol", "api_base": f"{engine_url}/v1", "api_key": "none"}
    config = {"model_list": [{"model_name": "smol", "litellm_params": target}]}
    variables = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY}
    return _started([litellm_program()], "/health/liveliness", config, variables)


def smg(engine_url):
    command = [smg_program(), "launch", "--worker-urls", engine_url, "--log-level", "warn"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return _started(command, "/readiness")


def bare_relay(engine_url):
    script = ROOT / "tests" / "benchmarks" / "bare_relay.py"
    command = [sys.executable, "-P", script, engine_url, hub_model(SMOL) / "tokenizer.json"]
    return _started(command, "/docs")


def cost(start, engine_url, *arguments):
    with start(engine_url) as gateway:
        script = ROOT / "tests" / "benchmarks" / "cost.py"
        command = [sys.executable, "-P", script, gateway.url, str(gateway.pid), *arguments]
        output = subprocess.check_output(command, env={**os.environ, "OPENAI_API_KEY": KEY})
    return {**json.loads(output), "start": gateway.seconds_to_ready}
