"""What keeps a request cheap: few writes, and memory that is freed as soon as it ends."""

import asyncio
import gc
from unittest.mock import Mock, call

import pytest

from tests.support.http import CHAT, user, wait_until
from tokenport.api.http.write_batching import BatchingTransport
from tokenport_adapters.protocol import Job


@pytest.mark.parametrize("streams", [False, True])
def test_an_ended_request_is_freed_without_the_garbage_collector(scripted, streams):
    def jobs_alive():
        return sum(type(each) is Job and each.cache_salt == salt for each in gc.get_objects())

    fields = {"messages": user("a"), "max_tokens": 3, "cache_salt": (salt := f"freed {streams}")}
    gc.disable()
    try:
        scripted.stream(CHAT, **fields) if streams else scripted.chat(**fields)
        assert jobs_alive()
        scripted.engine.reset()
        wait_until(lambda: not jobs_alive(), 5)
    finally:
        gc.enable()


async def test_small_writes_are_joined_and_none_is_overtaken():
    batching = BatchingTransport(transport := Mock(is_closing=lambda: False))
    for part in (b"head", b"body"):
        batching.write(part)
    assert not transport.mock_calls
    await asyncio.sleep(0)
    for part in (b"a", large := bytes(2**15), b"last"):
        batching.write(part)
    batching.close()
    await asyncio.sleep(0)
    writes = map(call.write, (b"headbody", b"a" + large, b"last"))
    assert transport.mock_calls == [*writes, call.close()]
