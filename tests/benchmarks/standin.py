"""A stand-in for a fast vLLM server, for measuring what a gateway adds. It runs no model.

    standin.py TOKENIZER_JSON PORT [SECONDS_PER_STEP [CONTEXT]]

Like a real engine it advances all open streams by one token a step, and writes one frame a token.
Frames follow vLLM 0.32. Needs aiohttp and tokenizers.
"""

import asyncio
import json
import sys

from aiohttp import web
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(sys.argv[1])
STEP_S = float(sys.argv[3]) if len(sys.argv) > 3 else 0.02
CONTEXT = int(sys.argv[4]) if len(sys.argv) > 4 else 8192
SCRIPT = TOKENIZER.encode(
    " Rivers carry sediment from the hills to the sea, and over centuries they build wide deltas.",
    add_special_tokens=False,
).ids
TEXT = {token: TOKENIZER.decode([token]) for token in SCRIPT}
HEAD = {"id": "cmpl-0", "created": 0, "model": "smol"}
step = asyncio.Event()


def scripted(start, count):
    return [SCRIPT[i % len(SCRIPT)] for i in range(start, start + count)]


def completion_choice(body, ids, finish):
    choice = {
        "index": 0,
        "text": "".join(TEXT[i] for i in ids),
        "logprobs": None,
        "finish_reason": finish,
        "stop_reason": None,
    }
    if body.get("return_token_ids"):
        choice["token_ids"] = ids
    if body.get("logprobs") is not None:
        name = "token_id:{}".format if body.get("return_tokens_as_token_ids") else TEXT.get
        tops = [[i, *[o for o in TEXT if o != i][: max(body["logprobs"] - 1, 0)]] for i in ids]
        choice["logprobs"] = {
            "text_offset": [0] * len(ids),
            "token_logprobs": [-0.7561250329] * len(ids),
            "tokens": [name(i) for i in ids],
            "top_logprobs": [
                {name(o): -0.7561250329 - 1.3 * k for k, o in enumerate(t)} for t in tops
            ],
        }
    return choice


def chat_choice(body, ids, finish):
    message = {"role": "assistant", "content": "".join(TEXT[i] for i in ids)}
    choice = {
        "index": 0,
        "delta" if body.get("stream") else "message": message,
        "logprobs": None,
        "finish_reason": finish,
    }
    if body.get("logprobs"):

        def entry(token, rank=0):
            return {
                "token": TEXT[token],
                "logprob": -0.7561250329 - 1.3 * rank,
                "bytes": list(TEXT[token].encode()),
            }

        count = body.get("top_logprobs") or 0
        choice["logprobs"] = {
            "content": [
                {
                    **entry(i),
                    "top_logprobs": [
                        entry(o, k) for k, o in enumerate([i, *[o for o in TEXT if o != i]][:count])
                    ],
                }
                for i in ids
            ]
        }
    return choice


async def generate(request):
    body = await request.json()
    chat = "messages" in body
    choose = chat_choice if chat else completion_choice
    count = body.get("max_tokens") or body.get("max_completion_tokens") or 16
    usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
    if not body.get("stream"):
        return web.json_response(
            {
                **HEAD,
                "object": "chat.completion" if chat else "text_completion",
                "choices": [choose(body, scripted(0, count), "length")],
                "usage": usage,
            }
        )
    head = {**HEAD, "object": "chat.completion.chunk" if chat else "text_completion"}
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    options = body.get("stream_options") or {}
    try:
        for i in range(count):
            if STEP_S:
                await step.wait()
            choice = choose(body, scripted(i, 1), "length" if i == count - 1 else None)
            frame = {**head, "choices": [choice]}
            if options.get("continuous_usage_stats"):
                frame["usage"] = {**usage, "completion_tokens": i + 1, "total_tokens": i + 2}
            await response.write(b"data: %b\n\n" % json.dumps(frame).encode())
        if options.get("include_usage"):
            await response.write(
                b"data: %b\n\n" % json.dumps({**head, "choices": [], "usage": usage}).encode()
            )
        await response.write(b"data: [DONE]\n\n")
    except ConnectionError:
        pass
    return response


async def tokenize(request):
    body = await request.json()
    ids = TOKENIZER.encode(
        body["prompt"], add_special_tokens=body.get("add_special_tokens", True)
    ).ids
    return web.json_response({"count": len(ids), "max_model_len": CONTEXT, "tokens": ids})


async def detokenize(request):
    ids = (await request.json())["tokens"]
    return web.json_response({"prompt": TOKENIZER.decode(ids, skip_special_tokens=False)})


def constant(value):
    async def handler(_):
        return web.json_response(value)

    return handler


async def clock(_):
    async def tick():
        while True:
            await asyncio.sleep(STEP_S or 1)
            step.set()
            step.clear()

    task = asyncio.create_task(tick())
    yield
    task.cancel()


app = web.Application(client_max_size=2**26)
app.cleanup_ctx.append(clock)
app.add_routes(
    [
        web.post("/v1/completions", generate),
        web.post("/v1/chat/completions", generate),
        web.post("/tokenize", tokenize),
        web.post("/detokenize", detokenize),
        web.get("/health", constant({})),
        web.get("/version", constant({"version": "0.32.0"})),
        web.get(
            "/v1/models",
            constant(
                {
                    "object": "list",
                    "data": [
                        {
                            "id": "smol",
                            "object": "model",
                            "owned_by": "vllm",
                            "root": "smol",
                            "max_model_len": CONTEXT,
                        }
                    ],
                }
            ),
        ),
    ]
)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), print=None, access_log=None, backlog=4096)
