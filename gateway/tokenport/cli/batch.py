"""The `tokenport batch` command."""

from pathlib import Path
from typing import Annotated

import typer

from tokenport.batch.settings import (
    BatchError,
    BatchFormat,
    BatchSettings,
    BatchTask,
    parse_fields,
)
from tokenport.cli.error_exit import fail
from tokenport.cli.file_limit import allow_many_connections

_SOME_ROWS_FAILED = 3


def batch(
    input_path: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="JSON Lines, JSON, CSV, TSV, Parquet, text, or a folder of them."
        ),
    ],
    output_path: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="The results, in the input's order.")
    ],
    url: Annotated[str | None, typer.Option(help="A running gateway.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Default: the gateway's only one, or the config's first.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A config file, for a gateway of the job's own.")
    ] = None,
    task: Annotated[
        BatchTask | None, typer.Option(help="Default: generate, or chat for a column 'messages'.")
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="Default: prompt, messages, text or input.")
    ] = None,
    continuation_column: Annotated[
        str | None, typer.Option(help="With --task score: what is scored after the prompt.")
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A request field; repeatable."),
    ] = None,
    output_format: Annotated[
        BatchFormat, typer.Option("--format", help="Of OUTPUT, whatever its name.")
    ] = BatchFormat.JSONL,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests at once.")] = 32,
    api_key: Annotated[
        str | None, typer.Option(envvar="TOKENPORT_API_KEY", help="If the gateway has api_keys.")
    ] = None,
) -> None:
    """Run each row of a file through a model. Run it again to resume. Exits 3 if rows failed."""
    # Imported here, so that the other commands start no slower.
    from tokenport.batch.job import default_model, run_job
    from tokenport.batch.output.output_file import OutputFile
    from tokenport.batch.private import PrivateGateway
    from tokenport.batch.progress_reporter import summary
    from tokenport.batch.sending.http_client import GatewayAddress

    allow_many_connections()
    gateway: GatewayAddress | PrivateGateway
    try:
        given, output = parse_fields(fields or []), OutputFile(output_path, output_format)
        if url and not config:
            gateway = GatewayAddress(url, api_key)
            name = model or default_model(gateway, output)
        elif config and not url:
            gateway = PrivateGateway(config, model)
            name = gateway.model
        else:
            fail("give either --url URL or --config FILE")
        settings = BatchSettings(name, bool(model), task, column, continuation_column, given)
        journal = run_job(input_path, output, settings, gateway, concurrency)
    except BatchError as error:
        fail(" ".join(str(error).splitlines()))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else error)
    typer.echo(summary(output_path, journal))
    raise typer.Exit(_SOME_ROWS_FAILED if journal.errors else 0)
