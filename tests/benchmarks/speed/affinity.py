"""Conversations on two replicas: routing by prefix, against round robin."""

import random
from functools import partial
from itertools import cycle
from statistics import fmean
from time import perf_counter

from tests.benchmarks.load import words
from tests.benchmarks.report import in_turns
from tests.support.gateway import attached
from tests.support.http import CHAT, events, user
from tests.support.parts import SMOL, gguf

# More than one replica's 16 caches hold, and fewer than those of both.
CONVERSATIONS = 24
TURNS, DOCUMENT_TOKENS = 6, 400


def take_turn(gateway, model, messages):
    """Adds the reply to the messages, and returns the seconds to its first token."""
    began, fields = perf_counter(), {"max_tokens": 4, "ignore_eos": True, "temperature": 0}
    with gateway.open_stream(CHAT, model=model, messages=messages, **fields) as response:
        chunks = events(response)
        first, seconds = next(chunks), perf_counter() - began
        deltas = [each["choices"][0]["delta"] for each in (first, *chunks) if each != "[DONE]"]
    messages.append({"role": "assistant", "content": "".join(each["content"] for each in deltas)})
    return seconds


def mean_wait(models):
    """Over every turn, the first ones too. Each round takes the conversations in a new order."""
    chats = [
        [{"role": "system", "content": words(DOCUMENT_TOKENS, seed)}]
        for seed in range(CONVERSATIONS)
    ]
    replica, order, waits = {"source": str(gguf(SMOL, "q8_0"))}, random.Random(0), []
    with attached({"name": "a", **replica}, {"name": "b", **replica}) as gateway:
        for _ in range(TURNS):
            for messages in order.sample(chats, len(chats)):
                messages += user(words(8, order.random()))
                waits.append(take_turn(gateway, next(models), messages))
    return 1000 * fmean(waits)


def run(report):
    report.heading("Time to first token, with two llama.cpp replicas")
    ways = {"round robin": ["smol@a", "smol@b"], "routing by prefix": ["smol"]}
    waits = in_turns({name: partial(mean_wait, cycle(each)) for name, each in ways.items()}, 3)
    for name, wait in waits.items():
        report.figure(name, wait, "ms")
    share = waits["routing by prefix"] / waits["round robin"]
    report.at_most("routing by prefix, by round robin", share, 0.5)
