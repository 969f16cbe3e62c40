"""tokenport serve"""

import logging
import resource
import socket
import sys
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop

from tokenport.app import build_app
from tokenport.cli.error_exit import fail
from tokenport.config.checks import ConfigError, parse_config, with_admin_key
from tokenport.config.schema import Config
from tokenport.config.yaml_file import ConfigFileError, load_config, parse_option
from tokenport.server import GatewayServer
from tokenport.state import GatewayState
from tokenport_adapters.errors import LoadError

log = logging.getLogger(__name__)


def serve(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, a folder or a .gguf file.", show_default=False)
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A config file, in place of MODEL.")] = None,
    engine: Annotated[
        str | None, typer.Option(help="Default: llamacpp for GGUF, else transformers.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="A running server, for an engine that attaches to one.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients send. Default: MODEL.")] = None,
    alias: Annotated[
        list[str] | None, typer.Option(help="A further name, in which * is any text; repeatable.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="Where the tokenizer and template are. Default: MODEL.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file, or chatml-tools. Default: the model's own.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="generate, embed or transcribe.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="KEY=VALUE", help="An engine option; repeatable."),
    ] = None,
    logprobs_mode: Annotated[
        str | None, typer.Option(help="For requests that name none: raw, temperature or processed.")
    ] = None,
    state_dir: Annotated[
        str | None, typer.Option(help="A folder in which weight updates and adapters are stored.")
    ] = None,
    admin_key: Annotated[
        str | None,
        typer.Option(envvar="TOKENPORT_ADMIN_KEY", help="For /admin, unless the config has one."),
    ] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    trainer_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="A second port, on which no route needs a key."),
    ] = None,
    trainer_host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
) -> None:
    """Serve one model, or those in a config file."""
    if model and model.endswith((".yaml", ".yml")):
        fail(f"for a config file, write --config {model}")
    if trainer_host and trainer_port is None:
        fail("--trainer-host needs --trainer-port")
    for_a_model = model, engine, url, name, alias, tokenizer, chat_template, task, option
    try:
        if model and not config:
            replica = {"engine": engine, "url": url, "options": _options(option or [])}
            entry: dict[str, Any] = {"source": model, "aliases": alias, "replicas": [replica]}
            entry |= {"tokenizer": tokenizer, "chat_template": chat_template, "task": task}
            if logprobs_mode:
                entry["defaults"] = {"logprobs_mode": logprobs_mode.removesuffix("_logprobs")}
            settings = parse_config({"models": {name or model: entry}, "state_dir": state_dir})
        elif config and not any((*for_a_model, logprobs_mode, state_dir)):
            settings = load_config(config)
        else:
            fail("give either MODEL or --config FILE, in which a model's other flags go")
        settings = with_admin_key(settings, admin_key)
    except ConfigError as error:
        fail(f"{error.path[-1]}: {error.message}")
    except ConfigFileError as error:
        fail(error)
    _run(settings, config, admin_key, host, port, trainer_host or "127.0.0.1", trainer_port)


def _options(pairs: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            fail(f"-o takes KEY=VALUE, not '{pair}'")
        options[key] = parse_option(key, text)
    return options


def _listen(host: str, port: int, flags: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        fail(f"cannot listen on {host} port {port}: {cause}. Choose another {flags}.")


def _url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _is_exposed(listener: socket.socket) -> bool:
    return not ip_address(listener.getsockname()[0]).is_loopback


def _run(
    config: Config,
    file: Path | None,
    admin_key: str | None,
    host: str,
    port: int,
    trainer_host: str,
    trainer_port: int | None,
) -> None:
    # Before any load, so that a port in use is found at once.
    listener, trainer = _listen(host, port, "--host or --port"), None
    if trainer_port is not None:
        trainer = _listen(trainer_host, trainer_port, "--trainer-host or --trainer-port")
        trainer_port = trainer.getsockname()[1]
    # A request's port is all that tells whether it needs a key.
    if trainer_port == (port := listener.getsockname()[1]):
        fail("--trainer-port must differ from --port")
    _set_up_logs()
    allow_many_connections()
    # While a thread works on a huge prompt, each read and write of a stream waits this long.
    sys.setswitchinterval(0.0002)
    if trainer:
        log.info("trainers need no key at %s", _url(*trainer.getsockname()[:2]))
        if _is_exposed(trainer):
            log.warning("whoever reaches the trainer's port can replace the models' weights")

    async def run() -> None:
        state = GatewayState(config, file, _is_exposed(listener), trainer_port)
        state.admin_key, server = admin_key, GatewayServer(build_app(state))
        await server.serve_on(listener, _url(host, port), *filter(None, [trainer]))

    try:
        uvloop.run(run())
    except LoadError as error:
        fail(error)


def _set_up_logs() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("tokenport", "tokenport_adapters"):
        logging.getLogger(package).setLevel(logging.INFO)


def allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024, since each stream takes two."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
