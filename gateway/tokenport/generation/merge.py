"""Runs a request's sequences side by side."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")
_BACKLOG = 256


async def in_order(streams: Sequence[AsyncGenerator[T, None]]) -> list[T]:
    """The one result of each stream."""

    async def numbered(index: int) -> AsyncGenerator[tuple[int, T], None]:
        async with aclosing(streams[index]) as stream:
            async for item in stream:
                yield index, item

    results: dict[int, T] = {}
    async with aclosing(merge(list(map(numbered, range(len(streams)))))) as batches:
        async for batch in batches:
            results.update(batch)
    return [results[index] for index in range(len(streams))]


async def merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[list[T], None]:
    """Yields whatever has arrived. The first failure, or closing this, closes all the streams."""
    if len(streams) == 1:
        async with aclosing(streams[0]) as only:
            async for item in only:
                yield [item]
        return
    arrived: list[T] = []
    ended: list[asyncio.Task[None]] = []
    news, taken = asyncio.Event(), asyncio.Event()

    async def pump(stream: AsyncGenerator[T, None]) -> None:
        async with aclosing(stream):
            async for item in stream:
                arrived.append(item)
                news.set()
                # A client that does not read must hold the streams back, not fill the memory.
                while len(arrived) > len(streams) + _BACKLOG:
                    taken.clear()
                    await taken.wait()

    def note_end(task: asyncio.Task[None]) -> None:
        ended.append(task)
        news.set()

    tasks = {asyncio.create_task(pump(stream)) for stream in streams}
    for task in tasks:
        task.add_done_callback(note_end)
    try:
        while tasks or arrived:
            await news.wait()
            news.clear()
            while arrived:
                items, arrived[:] = arrived[:], []
                taken.set()
                yield items
            while ended:
                tasks.remove(task := ended.pop())
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
