"""What a request's sequences have in common reaches a worker once, and is held there once."""

import asyncio

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.support.engines.local import local_engine, steps, worker_of
from tests.support.references.weights import checkpoint_gguf
from tokenport_adapters.local.worker import worker_connection
from tokenport_adapters.local.worker.ipc import Submit
from tokenport_adapters.local.worker.shared_fields import SharedFields
from tokenport_adapters.protocol import Job, Media, Sampling


def forcing(token):
    """Return a `Sampling` of half a megabyte, under which only this token can win."""
    return Sampling(logit_bias=tuple((t, 100.0 if t == token else -1.0) for t in range(49_000)))


@pytest.fixture(scope="module")
async def engine():
    async with local_engine(checkpoint_gguf(0)) as started:
        yield started


async def sampled(engine, job):
    return [token for step in await steps(engine, job) for token in step.ids]


async def test_many_choices_cost_one_copy_of_their_sampling_and_prompt(engine, monkeypatch):
    sizes, frame = [], worker_connection.frame
    monkeypatch.setattr(
        worker_connection, "frame", lambda sent: sizes.append(len(data := frame(sent))) or data
    )
    worker, job = worker_of(engine), Job([1000] * 500, 1, sampling=forcing(7))
    await sampled(engine, replace(job, sampling=Sampling()))
    resting = worker.memory_info().rss
    choices = [asyncio.create_task(sampled(engine, replace(job, seed=n))) for n in range(200)]
    await choices[0]
    grown = worker.memory_info().rss - resting
    assert await asyncio.gather(*choices) == [[7]] * 200
    assert sum(sizes) < 800_000 and grown < 100e6


async def test_no_job_gets_another_ones_values_as_the_tables_are_cleared(engine, monkeypatch):
    monkeypatch.setattr(worker_connection, "_SHARING_SECONDS", 0.002)
    engine._worker._clear_shared()
    kept = Job([5], 1, sampling=Sampling(allowed_token_ids=(9,)))
    for token in range(100, 300):
        # Each is freed in time, and a later one then gets its address.
        passing = Job([token], 1, sampling=Sampling(allowed_token_ids=(token,)))
        assert await asyncio.gather(sampled(engine, passing), sampled(engine, kept)) == [
            [token],
            [9],
        ]


def test_a_file_that_several_prompts_have_crosses_once():
    video, other = (Media("video", "", x * 100_000, "", 0, 0, 1) for x in (b"a", b"b"))
    moved = replace(video, start=1, end=2)
    jobs = [Job([0, 0], 1, media=each) for each in ((video, moved), (other, moved), (video,))]
    sender, receiver = SharedFields(), SharedFields()
    sent = [msgpack.encode(sender.pack(key, job)) for key, job in enumerate(jobs)]
    assert sum(map(len, sent)) < 202_000
    assert [receiver.unpack(msgpack.decode(each, type=Submit)) for each in sent] == jobs
