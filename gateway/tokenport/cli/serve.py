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
from tokenport.config.checks import ConfigError, parse_config
from tokenport.config.schema import Config
from tokenport.config.yaml_file import ConfigFileError, load_config, parse_option
from tokenport.server import GatewayServer
from tokenport.state import GatewayState
from tokenport_adapters.errors import LoadError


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
    task: Annotated[str | None, typer.Option(help="generate, the default, or embed.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="KEY=VALUE", help="An engine option; repeatable."),
    ] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
) -> None:
    """Serve one model, or those in a config file."""
    if model and model.endswith((".yaml", ".yml")):
        fail(f"for a config file, write --config {model}")
    try:
        if model and not config:
            replica = {"engine": engine, "url": url, "options": _options(option or [])}
            entry = {"source": model, "aliases": alias, "replicas": [replica]}
            entry |= {"tokenizer": tokenizer, "chat_template": chat_template, "task": task}
            settings = parse_config({"models": {name or model: entry}})
        elif config and not (
            model or engine or url or name or alias or tokenizer or chat_template or task or option
        ):
            settings = load_config(config)
        else:
            fail("give either MODEL or --config FILE; --config goes with --host and --port only")
    except ConfigError as error:
        fail(f"{error.path[-1]}: {error.message}")
    except ConfigFileError as error:
        fail(error)
    _run(settings, config, host, port)


def _options(pairs: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            fail(f"-o takes KEY=VALUE, not '{pair}'")
        options[key] = parse_option(key, text)
    return options


def _run(config: Config, file: Path | None, host: str, port: int) -> None:
    # Before any load, so that a port in use is found at once.
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        fail(f"cannot listen on {host} port {port}: {cause}. Choose another --host or --port.")
    _set_up_logs()
    allow_many_connections()
    # While a thread works on a huge prompt, each read and write of a stream waits this long.
    sys.setswitchinterval(0.0002)
    address, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if is_ipv6 else host}:{port}"

    async def run() -> None:
        state = GatewayState(config, file, exposed=not ip_address(address).is_loopback)
        await GatewayServer(build_app(state)).serve_on(listener, url)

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
