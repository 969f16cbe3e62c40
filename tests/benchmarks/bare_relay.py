"""The least that a gateway on Tokenport's libraries can do, to show what those alone cost.

    bare_relay.py ENGINE_URL TOKENIZER_JSON --host HOST --port PORT

It tokenises a chat's text, and then passes the request and the reply on unread. It has no keys,
limits, template, routing, checks, metrics or log.
"""

import argparse
import gc
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import uvicorn
from fastapi import FastAPI
from tokenizers import Tokenizer

parser = argparse.ArgumentParser()
for name in ("engine", "tokenizer", "--host", "--port"):
    parser.add_argument(name)
given = parser.parse_args()
TOKENIZER = Tokenizer.from_file(given.tokenizer)


class Relay:
    async def __call__(self, scope, receive, send):
        body = (await receive())["body"]
        request = msgspec.json.decode(body)
        TOKENIZER.encode_batch_fast([each["content"] for each in request["messages"]])
        async with self.session.post(scope["path"], data=body) as reply:
            headers = [(b"content-type", reply.content_type.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while not reply.content.at_eof():
                part = await reply.content.readany()
                more = not reply.content.at_eof()
                await send({"type": "http.response.body", "body": part, "more_body": more})

    @asynccontextmanager
    async def lifespan(self, _):
        connector, cookies = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        session = aiohttp.ClientSession(given.engine, connector=connector, cookie_jar=cookies)
        async with session as self.session:
            gc.freeze()
            yield


relay = Relay()
app = FastAPI(lifespan=relay.lifespan)
app.add_route("/v1/chat/completions", relay)
gc.set_threshold(10_000)
uvicorn.run(app, host=given.host, port=int(given.port), access_log=False, proxy_headers=False)
