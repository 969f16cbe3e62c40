"""Tools, real templates, and a scripted engine that says what it is told to."""

import json

from tests.support.engines.scripted import entry, playing
from tests.support.parts import SMOL, llama_source
from tests.support.references.forward_pass import tokenizer
from tokenport_adapters.protocol import Step


def function(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    described = {"name": name, "description": f"Gives the {name}."}
    described["parameters"] = {**parameters, "additionalProperties": False}
    return {"type": "function", "function": described | ({"strict": True} if strict else {})}


CITY = {"type": "string", "enum": ["Paris", "Rome"], "description": "A city."}
TOOLS = [function("weather", city=CITY), function("time")]


def real_template(name):
    return llama_source() / "models" / "templates" / f"{name}.jinja"


def call_text(name, **arguments):
    """A call as Qwen and Hermes write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def last_prompt(gateway):
    return tokenizer(SMOL).decode(gateway.engine.jobs[-1].prompt)


def saying(text, tokens_a_step=1, ends=True):
    """A script for a SmolLM2 gateway. Unless it `ends`, it runs out of tokens."""
    return sampling(tokenizer(SMOL).encode(text) + [2] * ends, tokens_a_step)


def sampling(ids, tokens_a_step=1):
    async def script(job):
        for start in range(0, len(ids), tokens_a_step):
            part = ids[start : start + tokens_a_step]
            yield Step(tuple(part), tuple(entry(token, job.logprobs or 0) for token in part))
        yield Step(finish="length")

    return script


def slowly(script):
    """The gateway joins the steps that it has at one time, so this waits between them."""

    async def slow(job):
        async for step in script(job):
            async for each in playing(0.001, step)(job):
                yield each

    return slow


def letter_by_letter(text):
    """Ids that the tokenizer would never give for this text."""
    return [token for letter in text for token in tokenizer(SMOL).encode(letter)]
