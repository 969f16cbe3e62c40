"""The engines' HTTP client, against a server that writes its replies byte for byte."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from time import monotonic
from traceback import format_exception

import pytest

from tokenport_adapters.errors import EngineUnavailable, JobNotStarted
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.remote import http, http_session
from tokenport_adapters.remote.pacing import Pacer

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("no_proxy_variables")]

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = (
    OK + b"Content-Type: Text/Event-Stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n"
)
CLOSE, NEXT = object(), object()


def whole(body, *headers):
    return OK + b"".join(headers) + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@asynccontextmanager
async def serving(*scripts, host="127.0.0.1", base="", **spec):
    """Each connection plays a script: bytes to write, events to wait for, `NEXT` and `CLOSE`.

    Yields a client, the requests' heads, and for each connection a task that ends with it.
    """
    heads, tasks = [], []

    async def play(reader, writer):
        tasks.append(asyncio.current_task())
        try:
            for item in [NEXT, *scripts[len(tasks) - 1]]:
                if item is CLOSE:
                    return
                if item is NEXT:
                    heads.append(await reader.readuntil(b"\r\n\r\n"))
                elif isinstance(item, asyncio.Event):
                    await item.wait()
                else:
                    writer.write(item)
                    await writer.drain()
                    await asyncio.sleep(0.001)
            await reader.read()
        except (ConnectionError, asyncio.IncompleteReadError):
            pass
        finally:
            writer.close()

    async with asyncio.timeout(30), await asyncio.start_server(play, "127.0.0.1", 0) as server:
        url = f"http://{host}:{server.sockets[0].getsockname()[1]}{base}"
        client = http.HttpClient(ReplicaSpec("a", "model", url=url, **spec))
        yield client, heads, tasks
        await client.close()
        await asyncio.gather(*tasks)


@pytest.mark.parametrize(
    "script",
    [
        [whole(b"body")],
        [bytes([byte]) for byte in whole(b"body")],
        [CHUNKED, chunk(b"bo"), chunk(b"dy"), chunk(b"")],
        [b"HTTP/1.0 200 OK\r\n\r\nbo", b"dy", CLOSE],
        [b"HTTP/1.1 103 Early Hints\r\n\r\n", whole(b"body")],
    ],
)
async def test_a_body_is_read_however_it_is_framed(script):
    async with serving(script) as (client, _, _):
        assert await client.fetch("/") == b"body"


@pytest.mark.parametrize(
    "script",
    [
        [CLOSE],
        [OK, CLOSE],
        [whole(b"body")[:-1], CLOSE],
        [CHUNKED, chunk(b"body"), CLOSE],
        [CHUNKED, b"not a size\r\n"],
        [b"SSH-2.0-OpenSSH\r\n"],
        [b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n"],
    ],
)
async def test_half_a_reply_never_passes_for_a_whole_one(script):
    async with serving(script) as (client, heads, _):
        with pytest.raises(EngineUnavailable, match="broke"):
            await client.fetch("/")
        assert len(heads) == 1


async def test_a_connection_is_used_again_and_no_reply_is_taken_for_another():
    scripts = (
        [whole(b"1"), NEXT, whole(b"2") + whole(b"stray")],
        [whole(b"3", b"Connection: close\r\n")],
        [whole(b"4"), NEXT, CLOSE],
        [whole(b"5")],
    )
    async with serving(*scripts) as (client, heads, _):
        assert [await client.fetch("/") for _ in range(5)] == [b"1", b"2", b"3", b"4", b"5"]
        assert len(heads) == 6


async def test_a_connection_that_was_idle_for_long_is_closed(monkeypatch):
    monkeypatch.setattr(http_session, "_IDLE_SECONDS", 0.05)
    async with serving([whole(b"1")], [whole(b"2")]) as (client, _, tasks):
        await client.fetch("/")
        await asyncio.sleep(0.1)
        assert await client.fetch("/") == b"2"
        await tasks[0]


async def test_a_server_that_is_gone_has_not_started_the_job():
    async with serving() as (client, _, _):
        pass
    with pytest.raises(JobNotStarted, match="cannot be reached"):
        await client.fetch("/")


@pytest.mark.parametrize("sent", [[], [CHUNKED, chunk(b"data: 1\n\n")]])
async def test_giving_up_closes_the_connection(sent):
    async with serving(sent) as (client, heads, tasks):
        asking = asyncio.create_task(client.fetch("/"))
        while not heads:
            await asyncio.sleep(0.01)
        asking.cancel()
        await tasks[0]


async def test_a_reply_that_is_not_read_holds_the_server_back():
    body = bytes(range(256)) * 2**17
    async with serving([whole(body), CLOSE]) as (client, _, tasks):
        with await client.open("/", None) as reply:
            assert not (await asyncio.wait(tasks, timeout=0.2))[0]
            first = await reply.read_some()
            assert len(first) < 2**20
            assert first + await reply.read() == body


async def test_the_request_names_the_host_and_not_the_address_that_it_went_to():
    settings = {"host": "engine.invalid", "address": "127.0.0.1", "api_key": "k"}
    async with serving([whole(b"")], base="/größe/v1/", **settings) as (client, heads, _):
        await client.fetch("/a b\r\n?model=c%2Fd", {"e": 1})
    line, *headers = heads[0].decode().splitlines()
    assert line == "POST /gr%C3%B6%C3%9Fe/a%20b%0D%0A?model=c%2Fd HTTP/1.1"
    assert headers[0].startswith("host: engine.invalid:")
    assert {"authorization: Bearer k", "content-length: 7"} <= set(headers)


async def test_a_held_stream_gives_its_events_together_and_loses_none(monkeypatch):
    monkeypatch.setattr(http, "PACER", pacer := Pacer())
    pacer.pause_after(10**12, 0, monotonic())
    first_came = asyncio.Event()
    later = [chunk(b"data: %d\n\n" % number) for number in range(1, 20)]
    script = [CHUNKED, chunk(b"data: 0\n\n"), first_came, *later, chunk(b"")]
    async with serving(script) as (client, _, _):
        batches = []
        async with aclosing(client.events("/", {}, lambda: 0.1)) as stream:
            async for events in stream:
                batches.append(events)
                first_came.set()
    assert [int(event) for events in batches for event in events] == list(range(20))
    assert batches[0] == [b"0"]
    assert len(batches) < 20


async def test_a_post_is_not_sent_again_when_a_reused_connection_breaks():
    async with serving([whole(b"1"), NEXT, CLOSE], [whole(b"2")]) as (client, heads, _):
        await client.fetch("/")
        with pytest.raises(EngineUnavailable, match="broke") as raised:
            await client.fetch("/", {})
        assert raised.type is not JobNotStarted
        assert [head.split()[0] for head in heads] == [b"GET", b"POST"]


@pytest.mark.parametrize("split", [0, -2])
async def test_a_connection_is_not_used_again_after_a_500(split):
    failure = whole(b"oops").replace(b"200 OK", b"500 Internal Server Error")
    first = [failure[:split], failure[split:], NEXT, CLOSE]
    async with serving(first, [whole(b"2")]) as (client, _, _):
        with pytest.raises(http.StatusError):
            await client.fetch("/", {})
        assert await client.fetch("/", {}) == b"2"


async def test_a_post_is_not_sent_on_a_connection_that_the_server_has_closed():
    async with serving([whole(b"1"), CLOSE], [whole(b"2")]) as (client, _, tasks):
        await client.fetch("/", {})
        await tasks[0]
        await asyncio.sleep(0.01)
        assert await client.fetch("/", {}) == b"2"


async def test_an_idle_connection_is_given_up_before_vllm_would_close_it():
    async with serving([whole(b"1")], [whole(b"2")]) as (client, _, _):
        await client.fetch("/", {})
        await asyncio.sleep(3.5)
        assert await client.fetch("/", {}) == b"2"


async def test_the_urls_query_is_on_every_request_and_in_no_log(caplog):
    echo = b"HTTP/1.1 404 No\r\nContent-Length: 12\r\n\r\n/c?sig=a%2Bb"
    script = [whole(b""), NEXT, whole(b""), NEXT, echo, NEXT, b"not HTTP\r\n"]
    async with serving(script, base="/v1?api-version=1&sig=a%2Bb") as (client, heads, _):
        await client.fetch("/a")
        await client.fetch("/b?mode=wait")
        with pytest.raises(http.StatusError):
            await client.fetch("/c")
        with pytest.raises(EngineUnavailable) as raised:
            await client.fetch("/d")
    assert [head.split()[1] for head in heads[:2]] == [
        b"/a?api-version=1&sig=a%2Bb",
        b"/b?api-version=1&sig=a%2Bb&mode=wait",
    ]
    assert "status 404 from /c" in caplog.text
    assert "sig=" not in caplog.text + "".join(format_exception(raised.value))


async def test_a_redirect_is_not_followed_and_a_cookie_is_not_kept():
    moved = b"HTTP/1.1 307 Moved\r\nLocation: /b\r\nSet-Cookie: a=1\r\nContent-Length: 0\r\n\r\n"
    async with serving([moved, NEXT, whole(b"")], host="localhost") as (client, heads, _):
        with pytest.raises(http.StatusError, match="307"):
            await client.fetch("/a")
        await client.fetch("/a")
    assert b"cookie" not in heads[1].lower()
