import asyncio

import pytest

from tokenport.routing.replicas.cache_slots import CacheSlotSemaphore

pytestmark = pytest.mark.quick


async def test_searches_get_slots_by_priority_and_one_that_leaves_keeps_none():
    slots, order = CacheSlotSemaphore(4), []

    async def search(name, count, priority):
        async with slots.reserve(count, priority):
            order.append(name)
            await asyncio.sleep(0)

    async with slots.reserve(3, 0):
        waiting = [("bulk", 9, 5), ("left", 4, -9), ("usual", 2, 0), ("urgent", 4, -5)]
        tasks = [asyncio.create_task(search(*each)) for each in waiting]
        await asyncio.sleep(0)
        tasks[1].cancel()
    await asyncio.wait(tasks, timeout=5)
    assert order == ["urgent", "usual", "bulk"]
