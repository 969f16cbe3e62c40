"""How much longer 16 sequences take than one on transformers, for each kind of cache."""

import random
from tempfile import TemporaryDirectory
from time import perf_counter

from tests.benchmarks.report import in_turns
from tests.support.engines.drive import Driver
from tests.support.parts import GRANITE, SMOL, USES_RANDOM_MODELS, hub_model
from tests.support.references.weights import random_model
from tokenport_adapters.local.transformers.load import load
from tokenport_adapters.protocol import Job, Sampling
from tokenport_adapters.registry import ReplicaSpec

BATCH, PROMPT_TOKENS, NEW_TOKENS, TARGET = 16, range(16, 49), 64, 5
RANDOM = (
    *("llama", "mistral", "gemma3_text", "gemma4_text", "gpt_oss", "olmo3", "llama4_text"),
    *("qwen3_next", "qwen3_5_text", "lfm2", "granitemoehybrid", "falcon_h1", "mamba2", "mamba"),
)
PUBLISHED = () if USES_RANDOM_MODELS else (SMOL, GRANITE)
VOCABULARY = 8192


def seconds(driver, rng, count):
    """Each prompt is new, so none comes from the prefix cache."""
    prompts = [rng.sample(range(VOCABULARY), rng.choice(PROMPT_TOKENS)) for _ in range(count)]
    jobs = [Job(ids, NEW_TOKENS, sampling=Sampling(temperature=0)) for ids in prompts]
    started = perf_counter()
    outcomes = driver.run(jobs)
    elapsed = perf_counter() - started
    assert {len(each.ids) for each in outcomes} == {NEW_TOKENS}
    return elapsed


def compare(report, name, folder, rounds, **options):
    driver, rng = Driver(load(ReplicaSpec(name, str(folder), options)).runner), random.Random(0)
    seconds(driver, rng, 2)
    contenders = {
        "one": lambda: seconds(driver, rng, 1),
        "all": lambda: seconds(driver, rng, BATCH),
    }
    times = in_turns(contenders, rounds)
    report.figure(f"{name}: one sequence", 1000 * times["one"], "ms")
    report.at_most(f"{name}: {BATCH} sequences / one", times["all"] / times["one"], TARGET)


def run(report):
    report.heading("transformers, float32: small random models, on one thread")
    for name in RANDOM:
        with TemporaryDirectory() as folder:
            random_model(name, vocab_size=VOCABULARY).save_pretrained(folder)
            compare(report, name, folder, rounds=7, threads=1)
    report.heading("transformers, float32: published models")
    for name in PUBLISHED:
        compare(report, name.partition("/")[2], hub_model(name), rounds=3, dtype="float32")
