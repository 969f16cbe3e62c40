"""Whether `tokenport batch` needs no more memory for ten times the rows. Exits 1 if it does.

python -m tests.benchmarks.batch_memory [ROWS] [jsonl|json|csv|txt|parquet]
"""

import argparse
import json
import multiprocessing
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from tests.support.gateway import TOKENPORT

MOST_GROWTH = 1.05


def prompts(count):
    """All different, and hard to compress."""
    return (f"Row {at} is {sha256(b'%d' % at).hexdigest()[:24]}" for at in range(count))


def write_input(path, count):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"prompt": list(prompts(count))}), path)
        return
    head, between, tail = {".json": ("[", ",", "]"), ".csv": ("prompt\n", "\n", "\n")}.get(
        path.suffix, ("", "\n", "\n")
    )
    with path.open("w") as file:
        for at, prompt in enumerate(prompts(count)):
            row = json.dumps({"prompt": prompt}) if "json" in path.suffix else prompt
            file.write((between if at else head) + row)
        file.write(tail)


def answer_as_a_gateway(listener):
    """Only the command's memory is measured, and a real gateway would be far slower."""
    choice = {"text": " a", "finish_reason": "length", "replica": "a", "weight_version": "0"}

    async def models(_):
        return web.json_response({"data": [{"id": "smol", "replicas": []}]})

    async def complete(request):
        usage = {"prompt_tokens": len((await request.json())["prompt"]), "completion_tokens": 1}
        return web.json_response({"choices": [choice], "usage": usage})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def stand_in():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=answer_as_a_gateway, args=(listener,))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def peak_megabytes(command):
    """By the kernel's high-water mark. `getrusage` would count this process's memory too."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(found[1]) if (found := re.search(r"VmHWM:\s*(\d+)", status)) else peak
            time.sleep(0.02)
    assert process.returncode == 0
    return peak / 1024


def check_output(path, count):
    with path.open() as file:
        for at, (text, prompt) in enumerate(zip(file, prompts(count), strict=True)):
            line = json.loads(text)
            assert line["index"] == at and line["input"] in (prompt, {"prompt": prompt})
            assert line["output"]["usage"]["prompt_tokens"] == len(prompt)


def measure(url, kind, count):
    """The peak of a whole run, and that of a rerun, which reads all of the output back."""
    with TemporaryDirectory() as folder:
        source, output = Path(folder, f"in.{kind}"), Path(folder, "out.jsonl")
        write_input(source, count)
        command = [*TOKENPORT, "batch", source, output, "--url", url, "--model", "smol"]
        command += ["--set", "max_tokens=1"]
        started = time.monotonic()
        first = peak_megabytes(command)
        rate = count / (time.monotonic() - started)
        again = peak_megabytes(command)
        check_output(output, count)
    print(
        f"{count:>9,} rows {first:6.1f} MiB, rerun {again:6.1f} MiB, {rate:,.0f} rows/s", flush=True
    )
    return max(first, again)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="?", default=1_000_000)
    kinds = ["jsonl", "json", "csv", "txt", "parquet"]
    parser.add_argument("kind", choices=kinds, nargs="?", default="jsonl")
    given = parser.parse_args()
    with stand_in() as url:
        small, large = (measure(url, given.kind, n) for n in (given.rows // 10, given.rows))
    print(f"ten times the rows: memory {large / small:.3f}")
    sys.exit(large / small > MOST_GROWTH)


if __name__ == "__main__":
    main()
