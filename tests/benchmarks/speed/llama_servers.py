"""llama.cpp's own two servers, on the work of the llama.cpp engine's benchmark."""

from contextlib import contextmanager
from functools import partial
from importlib.metadata import version

from tests.benchmarks.report import in_turns
from tests.benchmarks.speed.llamacpp import MODES, PROMPT_TOKENS, SAMPLED, serve
from tests.benchmarks.workload import Prompts
from tests.support.engines.servers import llama_server, new_environment, running
from tests.support.gateway import free_port
from tests.support.parts import SMOL, cached, fetch, gguf
from tokenport_adapters.local.options import usable_cores


@contextmanager
def python_server(file, threads):
    """llama-cpp-python's own. pip takes the wheel that it built before from its cache."""
    release = version("llama-cpp-python")

    def install(folder):
        pip = [new_environment(folder), "-m", "pip", "install"]
        fetch("llama-cpp-python's server", *pip, f"llama-cpp-python[server]=={release}")

    python, port = cached(f"llama-python-server-{release}", install) / "bin" / "python", free_port()
    command = [python, "-m", "llama_cpp.server", "--model", file, "--verbose", "false"]
    command += ["--n_threads", threads, "--n_threads_batch", threads]
    with running([*command, "--host", "127.0.0.1", "--port", port], port):
        yield f"http://127.0.0.1:{port}"


def run(report):
    """One at a time, since a server's idle threads may spin."""
    file, prompts, threads = gguf(SMOL, "q8_0"), Prompts(PROMPT_TOKENS), usable_cores()
    flags = ["--parallel", 16, "--ctx-size", 16384, "--threads", threads]
    report.heading("llama.cpp's own servers, on the same work")
    for name, server, own in (
        ("llama-server", llama_server(file, *flags), {}),
        # It has no ignore_eos.
        (
            "llama-cpp-python's server",
            python_server(file, threads),
            {"logit_bias": {0: -100, 2: -100}},
        ),
    ):
        with server as url:
            serve(url, prompts, 2, SAMPLED | own, count=4)
            for sequences, rounds in ((1, 3), (16, 1)):
                contenders = {
                    mode: partial(serve, url, prompts, sequences, fields | own)
                    for mode, (fields, _) in MODES.items()
                }
                for mode, speed in in_turns(contenders, rounds).items():
                    report.figure(f"{name}, {mode}, {sequences} at a time", speed, "tokens/s")
