"""Opens the ports of `tokenport serve`, and runs the gateway on them, in one process or several."""

import logging
import socket
import sys
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import typer
import uvloop

from tokenport.app import build_app
from tokenport.cli.error_exit import fail
from tokenport.cli.file_limit import allow_many_connections
from tokenport.config.schema import Config
from tokenport.server import GatewayServer
from tokenport.state import GatewayState
from tokenport.supervisor import Supervisor
from tokenport.workers.worker_role import WorkerRole
from tokenport_adapters.errors import LoadError

log = logging.getLogger(__name__)

Address = tuple[str, int]


@dataclass(frozen=True, slots=True)
class _Launch:
    file: Path | None
    admin_key: str | None
    url: str
    sockets: list[socket.socket]
    """The gateway's socket, then the trainers' if there is one."""

    def serve(self, config: Config, worker: WorkerRole | None = None) -> None:
        listener, *trainer = map(_shared_twin, self.sockets) if worker else self.sockets
        trainer_port = trainer[0].getsockname()[1] if trainer else None

        async def run() -> None:
            state = GatewayState(config, self.file, _is_exposed(listener), trainer_port, worker)
            state.admin_key, server = self.admin_key, GatewayServer(build_app(state))
            await server.serve_on(listener, self.url, *trainer)

        uvloop.run(run())

    def serve_as_worker(self, config: Config, worker: WorkerRole) -> None:
        try:
            self.serve(config, worker)
        except LoadError as error:
            sys.exit(f"error: {error}")


def launch(
    config: Config,
    file: Path | None,
    admin_key: str | None,
    address: Address,
    trainer_address: Address | None,
    workers: int,
) -> None:
    # Before any load, so that a port in use is found at once.
    sockets = [_listen(*address, "--host or --port")]
    if trainer_address:
        sockets.append(_listen(*trainer_address, "--trainer-host or --trainer-port"))
    # A request's port is all that tells whether it needs a key.
    if len({each.getsockname()[1] for each in sockets}) < len(sockets):
        fail("--trainer-port must differ from --port")
    _set_up_logs()
    allow_many_connections()
    # While a thread works on a huge prompt, each read and write of a stream waits this long.
    sys.setswitchinterval(0.0002)
    for trainer in sockets[1:]:
        log.info("trainers need no key at %s", _url(*trainer.getsockname()[:2]))
        if _is_exposed(trainer):
            log.warning("whoever reaches the trainer's port can replace the models' weights")
    url = _url(address[0], sockets[0].getsockname()[1])
    if workers > 1:
        # These only hold the ports, and take no connection.
        held = _Launch(file, admin_key, url, [_shared_twin(each, close=True) for each in sockets])
        raise typer.Exit(not Supervisor(config, workers, url, held.serve_as_worker).run())
    try:
        _Launch(file, admin_key, url, sockets).serve(config)
    except LoadError as error:
        fail(error)


def _listen(host: str, port: int, flags: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        fail(f"cannot listen on {host} port {port}: {cause}. Choose another {flags}.")


def _shared_twin(original: socket.socket, close: bool = False) -> socket.socket:
    """Return a socket at the same address, which others can share. It does not listen yet."""
    twin, address = socket.socket(original.family), original.getsockname()
    if close:
        original.close()
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        twin.setsockopt(socket.SOL_SOCKET, option, 1)
    if twin.family == socket.AF_INET6:
        twin.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    twin.bind(address)
    return twin


def _url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _is_exposed(listener: socket.socket) -> bool:
    return not ip_address(listener.getsockname()[0]).is_loopback


def _set_up_logs() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("tokenport", "tokenport_adapters"):
        logging.getLogger(package).setLevel(logging.INFO)
