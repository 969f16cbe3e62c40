"""The real `tokenport serve`, in a process of its own."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import yaml

from tests.support.http import LOOPBACK, Client, wait_until
from tests.support.parts import SMOL, hub_model

TOKENPORT = (sys.executable, "-m", "tokenport")
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = count(10_000 + 2000 * (_PROCESS % 10) + os.getpid() % 1000)


def free_port():
    """From below the range of outgoing connections, which could take it before its server does."""
    return next(port for port in _PORTS if _can_bind(port))


def _can_bind(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def answers(url):
    try:
        return httpx.get(url, **LOOPBACK).status_code == 200
    except httpx.TransportError:
        return False


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Gateway(Client):
    def __init__(self, process, port, log):
        super().__init__(f"http://127.0.0.1:{port}")
        self.process, self._log = process, log

    @property
    def log(self):
        return self._log.read_text()

    def requests_logged(self):
        return [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]

    def rewrite_config(self, config):
        text = config if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False)
        self._log.with_name("config.yaml").write_text(text)

    def wait_for(self, path):
        def is_up():
            assert self.process.poll() is None, self.log
            return answers(self.url + path)

        wait_until(is_up, 600)

    def wait_for_state(self, name, state, reason=""):
        def has_state():
            replica = self.replicas("smol")[name]
            return replica["state"] == state and reason in (replica["reason"] or "")

        try:
            wait_until(has_state)
        except AssertionError:
            raise AssertionError(f"{self.replicas('smol')[name]}\n{self.log[-3000:]}") from None

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "tokenport_adapters.local.worker" in child.cmdline()]


@contextmanager
def serving(*arguments, config=None, command=TOKENPORT, until="/ready", env=None):
    port = free_port()
    with TemporaryDirectory() as folder:
        if config:
            Path(folder, "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
            arguments = ("--config", "config.yaml", *arguments)
        log = Path(folder, "log")
        with log.open("w") as output:
            line = [*command, "serve", *map(str, arguments), "--port", str(port)]
            process = subprocess.Popen(line, stdout=output, stderr=output, cwd=folder, env=env)
        try:
            gateway = Gateway(process, port, log)
            gateway.wait_for(until)
            yield gateway
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def smol_config(*replicas, model=None, **settings):
    entry = {"source": str(hub_model(SMOL)), "replicas": list(replicas), **(model or {})}
    return {"models": {"smol": entry}, **settings}


@contextmanager
def attached(*replicas, ready=True, **settings):
    """A gateway that serves SmolLM2 as `smol` from these replicas."""
    with serving(config=smol_config(*replicas, **settings)) as gateway:
        if keys := settings.get("api_keys"):
            gateway.http.headers["authorization"] = f"Bearer {keys[0]['key']}"
        for name in gateway.replicas("smol") if ready else ():
            gateway.wait_for_state(name, "ready")
        yield gateway


def run_cli(*arguments, **options):
    command = [*TOKENPORT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
