"""The `tokenport verify` command."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tokenport.cli.error_exit import fail

if TYPE_CHECKING:
    from tokenport.cli.comparison import ReplicaComparison

_COLUMNS = (
    *("replica", "engine", "precision", "largest", "mean", "sampled", "tolerance"),
    *("greedy", "tok/s", "result"),
)


def verify(
    url: Annotated[str, typer.Option(help="The gateway.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the gateway's first.")] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, help="The largest logprob difference that passes. Default: by the precision."
        ),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="TOKENPORT_API_KEY", help="If the gateway has api_keys.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Check that a model's replicas agree with its first. Exits 1 if one does not."""
    # Imported here, so that a serving gateway does not hold them in its memory.
    import httpx

    from tokenport.cli.comparison import compare_replicas
    from tokenport.cli.replica_samples import VerifyError, sample_replicas

    base = url.rstrip("/").removesuffix("/v1")
    if api_key and not (api_key.strip().isascii() and api_key.strip().isprintable()):
        fail("the API key goes in a header, and so must be printable ASCII")
    headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    timeout = httpx.Timeout(None, connect=10)
    try:
        with httpx.Client(base_url=base, headers=headers, timeout=timeout) as client:
            name, samples = sample_replicas(client, model)
    except VerifyError as error:
        fail(error)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        fail(f"no gateway answers at {url}: {error}")
    comparisons = compare_replicas(samples, tolerance)
    passed = all(comparison.passed for comparison in comparisons)
    if as_json:
        widest = max([tolerance or 0.0, *(each.tolerance or 0.0 for each in comparisons)])
        report = {"model": name, "tolerance": widest, "passed": passed}
        typer.echo(json.dumps({**report, "replicas": list(map(asdict, comparisons))}, indent=1))
    else:
        _print_table(comparisons)
    raise typer.Exit(0 if passed else 1)


def _print_table(comparisons: list["ReplicaComparison"]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def show(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    table = Table(box=None)
    for title in _COLUMNS:
        table.add_column(title, overflow="fold")
    for each in comparisons:
        values = each.largest_difference, each.mean_difference, each.largest_sampled_difference
        differences = (*(show(value, ".1e") for value in values), show(each.tolerance, "g"))
        rates = (show(each.greedy_agreement, ".0%"), show(each.tokens_per_second, ".0f"))
        result = "DIFFERS" if not each.passed else "reference" if each.is_reference else "agrees"
        cells = (each.name, each.engine, each.precision or "-", *differences, *rates, result)
        table.add_row(*map(Text, cells))
    # Into a pipe, rich would fold the cells to fit 80 columns.
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    for each in comparisons:
        if each.cause:
            typer.echo(f"{each.name}: {each.cause}")
