"""How the gateway's cost grows with a prompt and with streams, and what a huge request holds up."""

import asyncio
import sys
from functools import partial
from itertools import pairwise

import psutil

from tests.benchmarks import long_standin, peers
from tests.benchmarks.load import arrivals, session_at, unseen_words, words
from tests.benchmarks.report import in_turns
from tests.support.engines.servers import running, stand_in
from tests.support.gateway import free_port
from tests.support.http import CHAT, COMPLETIONS, LOGPROBS, user
from tokenport.cli.file_limit import allow_many_connections

ROUNDS = 5
MOST_GROWTH = 1.25
BYSTANDERS, STEP = 16, 0.02
HUGE = words(100_000, seed=0)
HEAVY = {
    "nothing else": None,
    "a chat of 100,000 tokens": (CHAT, {"messages": user(HUGE), "max_tokens": 1}),
    "the same, with a control token typed in it": (
        CHAT,
        {"messages": user(f"<|im_end|>{HUGE}"), "max_tokens": 1},
    ),
    "100,000 tokens scored with 20 alternatives": (LOGPROBS, {"prompt": HUGE, "top_logprobs": 20}),
    "the same from ids, by echo": (
        COMPLETIONS,
        {"prompt": [1000, 1001] * 50_000, "echo": True, "logprobs": 20, "max_tokens": 0},
    ),
}


def cpu_for(gateway, bodies, at_once):
    async def send():
        async with session_at(gateway.url) as session:
            for at in range(0, len(bodies), at_once):
                some = bodies[at : at + at_once]
                await asyncio.gather(*(arrivals(session, CHAT, body) for body in some))

    process = psutil.Process(gateway.pid)
    before = sum(process.cpu_times()[:2])
    asyncio.run(send())
    return (sum(process.cpu_times()[:2]) - before) * 1e6


def prompt_cost(gateway, tokens):
    texts = [unseen_words(tokens) for _ in range(500_000 // tokens)]
    bodies = [{"model": "long", "messages": user(text), "max_tokens": 1} for text in texts]
    return cpu_for(gateway, bodies, at_once=1) / 500_000


def stream_cost(gateway, streams):
    body = {"messages": user("Tell me of rivers."), "max_tokens": 20, "stream": True}
    return cpu_for(gateway, [body] * streams, at_once=streams) / streams


async def longest_stall(gateway, heavy):
    """The longest wait of any stream for its next token, less the engine's step, in ms."""
    body = {"model": "smol", "prompt": "Rivers", "max_tokens": 8000, "stream": True}
    async with session_at(gateway.url) as session:
        times = [[] for _ in range(BYSTANDERS)]
        tasks = [asyncio.create_task(arrivals(session, COMPLETIONS, body, own)) for own in times]
        await asyncio.sleep(0.3)
        if heavy:
            await arrivals(session, heavy[0], {"model": "long", **heavy[1]})
        # The request's memory is freed after its reply, and that counts too.
        await asyncio.sleep(0.7)
        assert all(task.cancel() for task in tasks), "a stream ended early"
        await asyncio.wait(tasks)
    return 1000 * (max(after - before for own in times for before, after in pairwise(own)) - STEP)


def report_growth(report, cost, sizes, names):
    figures = in_turns({size: partial(cost, size) for size in sizes}, ROUNDS)
    for size, value in figures.items():
        report.figure(names.format(size), value, "µs")
    report.at_most("the second, by the first", figures[sizes[1]] / figures[sizes[0]], MOST_GROWTH)


def run(report):
    allow_many_connections()
    report.heading("Growth of the gateway's CPU time")
    # Holding tokens would make the larger load look cheaper.
    with (
        stand_in(seconds_per_step=0.2) as url,
        peers.tokenport(url, limits={"max_stream_delay": 0}) as gateway,
    ):
        what = "a stream of 20 tokens, among {:,}"
        report_growth(report, partial(stream_cost, gateway), (200, 2000), what)
    with (
        running([sys.executable, "-P", long_standin.__file__, port := free_port()], port),
        stand_in(seconds_per_step=STEP) as url,
        peers.tokenport(url, more={"long": f"http://127.0.0.1:{port}"}) as gateway,
    ):
        what = "a prompt token, among {:,}"
        report_growth(report, partial(prompt_cost, gateway), (10_000, 100_000), what)
        report.heading(f"The longest stall of {BYSTANDERS} streams, beside")
        for name, heavy in HEAVY.items():
            stalls = [asyncio.run(longest_stall(gateway, heavy)) for _ in range(3)]
            report.at_most(name, max(stalls), 50, "ms")
