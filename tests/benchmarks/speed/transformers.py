"""The transformers engine, through the gateway, against the library's own `generate`."""

import heapq
import random
from contextlib import ExitStack
from functools import partial
from time import perf_counter

import torch

from tests.benchmarks.report import in_turns
from tests.benchmarks.workload import STREAMED, Prompts, tokens_per_second
from tests.support.gateway import attached
from tests.support.parts import SMOL
from tests.support.references.forward_pass import reference
from tokenport_adapters.local.options import usable_cores

BATCH, PROMPT_TOKENS = 16, 32
EQUAL = [64] * BATCH
MIXED = random.Random(0).choices(range(8, 129), k=64)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIELDS = {"model": "smol", "temperature": 0, "ignore_eos": True}


def generate(prompts, lengths):
    """A batch runs until its longest is done. Only the tokens that were asked for count."""
    model = reference(SMOL).model.to(DEVICE)
    batches = torch.tensor(prompts.ids(len(lengths)), device=DEVICE).split(BATCH)
    started = perf_counter()
    for number, ids in enumerate(batches):
        longest = max(lengths[number * BATCH :][:BATCH])
        settings = {"max_new_tokens": longest, "do_sample": False, "eos_token_id": None}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        assert output.cpu().shape[1] == PROMPT_TOKENS + longest
    return sum(lengths) / (perf_counter() - started)


def serve(gateway, prompts, lengths):
    pairs = zip(prompts.texts(len(lengths)), lengths, strict=True)
    bodies = [{"prompt": text, "max_tokens": count, **FIELDS, **STREAMED} for text, count in pairs]
    return tokens_per_second(gateway.url, bodies, BATCH)


def passes_saved(lengths):
    """Return how many times more passes `generate` needs than a batch that is always refilled."""
    ends = [0] * BATCH
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return sum(max(lengths[at : at + BATCH]) for at in range(0, len(lengths), BATCH)) / max(ends)


def run(report):
    torch.set_num_threads(usable_cores())
    prompts = Prompts(PROMPT_TOKENS)
    variants = {"Tokenport": {}}
    if DEVICE == "cpu":
        variants["Tokenport without oneDNN"] = {"onednn": False}
    with ExitStack() as gateways:
        ways = {"generate": generate}
        for name, options in variants.items():
            replica = {"engine": "transformers", "options": {"dtype": "float32", **options}}
            ways[name] = partial(serve, gateways.enter_context(attached(replica)))

        def compare(lengths, rounds):
            return in_turns({x: partial(way, prompts, lengths) for x, way in ways.items()}, rounds)

        compare([4] * BATCH, rounds=1)
        for name, lengths, target in (
            ("16 equal requests", EQUAL, 0.95),
            ("64 uneven requests", MIXED, 1.4),
        ):
            report.heading(f"transformers, float32: {name}, {BATCH} at a time")
            speeds = compare(lengths, rounds=3)
            for contender, speed in speeds.items():
                report.figure(contender, speed, "tokens/s")
            report.figure("generate's passes / the fewest possible", passes_saved(lengths), "x")
            for contender in variants:
                ratio = speeds[contender] / speeds["generate"]
                report.at_least(f"{contender} / generate, {name}", ratio, target)
