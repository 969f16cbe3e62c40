"""A stand-in for a vLLM server with a long context, which scores a prompt in no time.

python -P long_standin.py PORT
"""

import json
import sys
from functools import cache

from aiohttp import web

CONTEXT = 131_072
_ROWS_A_WRITE = 100
_SAMPLED = 1000


@cache
def row(token, alternatives):
    ranked = [(token, alternatives + 1), *((100 + at, at + 1) for at in range(alternatives))]
    entries = {
        each: {"logprob": -0.7561250329017639 * rank, "rank": rank, "decoded_token": " word"}
        for each, rank in ranked
    }
    return b"," + json.dumps(entries, separators=(",", ":")).encode()


async def complete(request):
    body = await request.json()
    prompt, choice = body["prompt"], {"token_ids": [_SAMPLED], "finish_reason": "length"}
    if (count := body.get("logprobs")) is not None:
        top = {f"token_id:{_SAMPLED + at}": -1.0 - at for at in range(count or 1)}
        choice["logprobs"] = {"token_logprobs": [-1.0], "top_logprobs": [top]}
    reply = web.StreamResponse(headers={"content-type": "application/json"})
    await reply.prepare(request)
    await reply.write(b'{"choices":[' + json.dumps(choice).encode()[:-1])
    if (count := body.get("prompt_logprobs")) is not None:
        await reply.write(b',"prompt_logprobs":[null')
        for at in range(1, len(prompt), _ROWS_A_WRITE):
            await reply.write(
                b"".join(row(each, count) for each in prompt[at : at + _ROWS_A_WRITE])
            )
        await reply.write(b"]")
    await reply.write(b',"prompt_token_ids":%b}]}' % json.dumps(prompt).encode())
    return reply


async def models(_):
    return web.json_response({"data": [{"id": "long", "max_model_len": CONTEXT}]})


if __name__ == "__main__":
    app = web.Application(client_max_size=2**26)
    app.add_routes([web.post("/v1/completions", complete)])
    app.add_routes([web.get("/health", models), web.get("/v1/models", models)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None)
