"""The `tokenport perplexity` command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import msgspec
import typer
import uvloop

from tokenport.batch.settings import BatchError
from tokenport.cli.error_exit import fail

_FIGURES = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")


def perplexity(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Text files, each one document.")
    ],
    url: Annotated[str, typer.Option(help="The gateway.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the gateway's only one.")] = None,
    window: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens that the model reads at once. Default: its context - 1."),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(min=1, help="New tokens in each window. Default: all, so with no overlap."),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Windows in one request.")] = 8,
    add_special_tokens: Annotated[
        bool,
        typer.Option("--add-special-tokens", help="Also score the tokenizer's own, such as BOS."),
    ] = False,
    api_key: Annotated[
        str | None, typer.Option(envvar="TOKENPORT_API_KEY", help="If the gateway has api_keys.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Give a model's perplexity on texts of any length, as lm-eval computes it."""
    # Imported here, so that the other commands start no slower.
    import httpx

    from tokenport.batch.sending.http_client import GatewayAddress
    from tokenport.batch.sending.served_models import only_model, served_models
    from tokenport.client import Client, GatewayError

    try:
        texts = list(map(_read, files))
        # This also reports a wrong address or key, before any text is sent.
        served = uvloop.run(served_models(GatewayAddress(url, api_key)))
        name = model or only_model(served)
        with Client(url, name, api_key and api_key.strip()) as client, _progress_bar() as show:
            result = client.perplexity(
                texts,
                window=window,
                stride=stride,
                batch_size=batch_size,
                add_special_tokens=add_special_tokens,
                on_progress=show,
            )
    except (BatchError, GatewayError, ValueError) as error:
        fail(error)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else error)
    except httpx.HTTPError as error:
        fail(f"the gateway at {url} stopped answering: {str(error) or type(error).__name__}")
    report = {each: getattr(result, each) for each in _FIGURES} | asdict(result) | {"model": name}
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report), indent=1))
        return
    for title, value in (report | {"replicas": ", ".join(result.replicas)}).items():
        typer.echo(f"{title:<17}{value:.4f}" if isinstance(value, float) else f"{title:<17}{value}")


def _read(path: Path) -> str:
    from tokenport.batch.input.readers.plain_text import check_text, open_text

    if path.exists() and not path.is_file():
        raise BatchError(f"{path} must be a plain file")
    check_text(path)
    with open_text(path) as file:
        if not (text := file.read()):
            raise BatchError(f"{path} is empty")
    return text


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows a bar on a terminal, and otherwise a line at each tenth."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, tenths = Console(stderr=True), 0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    is_plain = not console.is_interactive
    with Progress(*columns, console=console, transient=True, disable=is_plain) as bar:
        task = bar.add_task("tokens", total=None)

        def show(done: int, total: int) -> None:
            nonlocal tenths
            bar.update(task, completed=done, total=total)
            if is_plain and done * 10 // total > tenths:
                tenths = done * 10 // total
                console.out(f"{done:,}/{total:,} tokens", highlight=False)

        yield show
