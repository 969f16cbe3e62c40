"""The llama.cpp engine, through the gateway, against a bare loop and llama.cpp's two servers."""

from contextlib import closing, contextmanager
from functools import partial
from importlib.metadata import version

from tests.benchmarks.report import in_turns
from tests.benchmarks.workload import STREAMED, Prompts, tokens_per_second
from tests.support.engines.servers import llama_server, new_environment, running
from tests.support.gateway import attached, free_port
from tests.support.parts import SMOL, cached, fetch, gguf
from tokenport_adapters.local.options import usable_cores

PROMPT_TOKENS, OUTPUT_TOKENS = 16, 64
ROUNDS = {1: 9, 16: 5}
# The peers' defaults would narrow the choice, and so make less work of it.
SAMPLED = {"temperature": 1, "top_p": 0.9, "top_k": 0, "min_p": 0, "seed": 1}
MODES = {"greedy": ({"temperature": 0}, 0.95), "top_p": (SAMPLED, 0.92)}
BARE = "bare llama_decode loop, argmax"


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


def serve(url, prompts, sequences, fields, count=OUTPUT_TOKENS):
    common = {"model": "smol", "max_tokens": count, "ignore_eos": True, **fields}
    bodies = [{"prompt": text, **common} for text in prompts.texts(sequences)]
    return tokens_per_second(url, bodies, sequences)


def against_the_bare_loop(report, file, prompts):
    from tests.benchmarks.bare_llama import BareLoop

    replica = {"engine": "llamacpp", "source": str(file)}
    with attached(replica) as gateway, closing(BareLoop(file)) as loop:

        def bare(sequences, count=OUTPUT_TOKENS):
            return loop.tokens_per_second(prompts.ids(sequences), count)

        bare(16, count=4)
        serve(gateway.url, prompts, 16, SAMPLED, count=4)
        for sequences, rounds in ROUNDS.items():
            report.heading(f"llama.cpp, q8_0: {sequences} at a time")
            contenders = {BARE: partial(bare, sequences)} | {
                f"Tokenport, {mode}": partial(
                    serve, gateway.url, prompts, sequences, fields | STREAMED
                )
                for mode, (fields, _) in MODES.items()
            }
            speeds = in_turns(contenders, rounds)
            for name, speed in speeds.items():
                report.figure(name, speed, "tokens/s")
            for mode, (_, target) in MODES.items():
                ratio = speeds[f"Tokenport, {mode}"] / speeds[BARE]
                report.at_least(
                    f"Tokenport / bare loop, {mode}, {sequences} at a time", ratio, target
                )


def peers(report, file, prompts):
    """One at a time, since a server's idle threads may spin."""
    threads = usable_cores()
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


def run(report):
    file, prompts = gguf(SMOL, "q8_0"), Prompts(PROMPT_TOKENS)
    against_the_bare_loop(report, file, prompts)
    peers(report, file, prompts)
