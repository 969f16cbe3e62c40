"""The llama.cpp engine, through the gateway, against a bare loop in the same library."""

from functools import partial

from tests.benchmarks.report import in_turns
from tests.benchmarks.workload import STREAMED, Prompts, tokens_per_second
from tests.support.gateway import attached
from tests.support.parts import SMOL, gguf

PROMPT_TOKENS, OUTPUT_TOKENS = 16, 64
ROUNDS = {1: 9, 16: 5}
# The peers' defaults would narrow the choice, and so make less work of it.
SAMPLED = {"temperature": 1, "top_p": 0.9, "top_k": 0, "min_p": 0, "seed": 1}
MODES = {"greedy": ({"temperature": 0}, 0.95), "top_p": (SAMPLED, 0.92)}
BARE = "bare llama_decode loop, argmax"


def serve(url, prompts, sequences, fields, count=OUTPUT_TOKENS):
    common = {"model": "smol", "max_tokens": count, "ignore_eos": True, **fields}
    bodies = [{"prompt": text, **common} for text in prompts.texts(sequences)]
    return tokens_per_second(url, bodies, sequences)


def run(report):
    from tests.benchmarks.bare_llama import bare_loop

    file, prompts = gguf(SMOL, "q8_0"), Prompts(PROMPT_TOKENS)
    replica = {"engine": "llamacpp", "source": str(file)}
    with attached(replica) as gateway, bare_loop(file) as loop:

        def bare(sequences, count=OUTPUT_TOKENS):
            return loop(prompts.ids(sequences), count)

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
