"""What speculative decoding gains for one sequence, on each local engine."""

from functools import partial
from time import perf_counter
from uuid import uuid4

from tests.benchmarks.report import in_turns
from tests.support.gateway import serving
from tests.support.http import user
from tests.support.parts import SMOL, gguf, hub_model

ROUNDS = 3
LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PASSAGE = (
    "The harbour office opens at seven, when the first ferry comes in from the islands. Pilots sign"
    " the register, collect their radios and read the notices about tides and wrecks. Cargo that"
    " arrives after noon waits in the northern shed until a customs officer has counted it. Nobody"
    " may moor at the fuel pier overnight, except in a storm, and then only with a light burning at"
    " the stern. Complaints go in the green box beside the door."
)
COPY = [f"Repeat this text word for word:\n\n{PASSAGE}"]
WRITE = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Write a short story about a lighthouse keeper.",
]


def speed(gateway, replica, questions, max_tokens, outputs):
    """Return output tokens a second, with the prompts' time counted in."""
    fields = {"model": f"m@{replica}", "temperature": 0, "return_token_ids": True}
    fields["max_tokens"] = max_tokens
    started = perf_counter()
    replies = [
        gateway.chat(user(each), cache_salt=uuid4().hex, **fields)["token_ids"]
        for each in questions
    ]
    outputs[replica] = replies
    return sum(map(len, replies)) / (perf_counter() - started)


def compare(report, model, source, options, tasks):
    replicas = [
        {"name": name, "source": str(source), "options": each}
        for name, each in (("plain", {}), ("drafted", options))
    ]
    entry = {"source": str(hub_model(model)), "context_length": 512, "replicas": replicas}
    with serving(config={"models": {"m": entry}}) as gateway:
        for each in replicas:
            speed(gateway, each["name"], WRITE[:1], 4, {})
        for name, (questions, max_tokens, target) in tasks.items():
            outputs = {}
            contenders = {
                each: partial(speed, gateway, each, questions, max_tokens, outputs)
                for each in ("plain", "drafted")
            }
            speeds = in_turns(contenders, ROUNDS)
            agreement = "the same ids" if outputs["plain"] == outputs["drafted"] else "other ids"
            report.figure(f"{name}, without a draft", speeds["plain"], "tokens/s", agreement)
            report.at_least(name, speeds["drafted"] / speeds["plain"], target)


def run(report):
    sources = {"transformers": hub_model, "llama.cpp": partial(gguf, precision="q8_0")}
    for engine, source in sources.items():
        report.heading(f"Speculative decoding of one sequence on {engine}")
        lookups = {
            f"lookup on {engine}, copying": (COPY, 96, 1.8),
            f"lookup on {engine}, writing": (WRITE, 64, 0.95),
        }
        compare(report, SMOL, source(SMOL), {"draft": "ngram"}, lookups)
        drafted = {f"135M drafting for 1.7B on {engine}": (WRITE, 96, 1.3)}
        compare(report, LARGER, source(LARGER), {"draft_model": str(source(SMOL))}, drafted)
