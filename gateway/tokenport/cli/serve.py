"""tokenport serve"""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenport.cli.error_exit import fail
from tokenport.config.checks import ConfigError, parse_config, with_admin_key
from tokenport.config.yaml_file import ConfigFileError, load_config, parse_option
from tokenport.workers.worker_checks import check_for_workers
from tokenport_adapters._common.frozen_imports import frozen_imports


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
    workers: Annotated[
        int, typer.Option(min=1, max=256, help="Gateway processes on the port, for remote engines.")
    ] = 1,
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
    trainer = None if trainer_port is None else (trainer_host or "127.0.0.1", trainer_port)
    try:
        if workers > 1:
            check_for_workers(settings, workers, bool(trainer))
    except ConfigError as error:
        fail(error if config else error.message)
    # Imported here, so that the other commands need neither the server's time nor its memory.
    with frozen_imports():
        from tokenport.cli.launch import launch
    launch(settings, config, admin_key, (host, port), trainer, workers)


def _options(pairs: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            fail(f"-o takes KEY=VALUE, not '{pair}'")
        options[key] = parse_option(key, text)
    return options
