"""Calls Responses and Messages, and holds each reply and event to its SDK's own types."""

import json
from functools import cache

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.http import Unsuccessful

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_adapter = cache(TypeAdapter)


def checked(kind, data):
    _adapter(kind).validate_json(json.dumps(data), strict=True)
    return data


def response_tool(tool):
    """A chat's tool in the shape of Responses."""
    return {"type": "function", **tool["function"]}


def message_tool(tool):
    function = dict(tool["function"])
    return {"input_schema": function.pop("parameters"), **function}


def body_for(path, messages, **fields):
    """A request for a few tokens, with messages that both APIs read alike."""
    return {"input" if path == RESPONSES else "messages": messages, "max_tokens": 4, **fields}


def reply_of(path, events):
    return response_of(events) if path == RESPONSES else message_of(events)


def typed_events(response):
    if response.status_code != 200:
        raise Unsuccessful(response)
    lines = (line for line in response.iter_lines() if line and not line.startswith(":"))
    for name in lines:
        event = json.loads(next(lines).removeprefix("data: "))
        assert name == f"event: {event['type']}"
        yield event


def stream_events(gateway, path, **fields):
    with gateway.open_stream(path, **fields) as response:
        return list(typed_events(response))


def respond(gateway, stream=False, **fields):
    """A whole response. A stream's events must add up to it."""
    if stream:
        return response_of(stream_events(gateway, RESPONSES, **fields))
    return checked(Response, gateway.post(RESPONSES, **fields))


def create_message(gateway, stream=False, **fields):
    fields = {"max_tokens": 32_000, **fields}
    if stream:
        return message_of(stream_events(gateway, MESSAGES, **fields))
    return checked(Message, gateway.post(MESSAGES, **fields))


def message_error(gateway, status=400, path=MESSAGES, **fields):
    response = gateway.send(path, **{"max_tokens": 8, **fields})
    assert response.status_code == status, response.text
    return checked(ErrorResponse, response.json())["error"]


def response_of(events):
    """The response as a client has it that keeps each item when it is done."""
    assert [checked(ResponseStreamEvent, x)["sequence_number"] for x in events] == [
        *range(len(events))
    ]
    created, in_progress, *middle, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == f"response.{last['response']['status']}"
    assert last["response"]["id"] == created["response"]["id"]
    indexes = [event["output_index"] for event in middle]
    assert indexes == sorted(indexes)
    groups = [[x for x in middle if x["output_index"] == at] for at in range(indexes[-1] + 1)]
    items = list(map(_item_of, groups))
    assert list(map(_without_ids, items)) == list(map(_without_ids, last["response"]["output"]))
    return {**last["response"], "items_done": items}


def _without_ids(item):
    return {**item, "encrypted_content": None}


def _item_of(events):
    added, *inner, done = events
    item = done["item"]
    assert added["type"] == "response.output_item.added"
    assert done["type"] == "response.output_item.done"
    assert {added["item"]["id"], *(each["item_id"] for each in inner)} == {item["id"]}
    if "content" in item:
        part_added, *inner, part_done = inner
        assert (added["item"]["content"], part_added["part"]["text"]) == ([], "")
        assert [part_done["part"]] == item["content"]
    *deltas, whole = inner
    key = next(key for key in ("text", "arguments", "input") if key in whole)
    assert {each["type"] for each in deltas} <= {whole["type"].replace(".done", ".delta")}
    holder = item["content"][0] if key == "text" else item
    assert "".join(each["delta"] for each in deltas) == whole[key] == holder[key]
    if item["type"] == "message":
        logprobs = [token for each in deltas for token in each["logprobs"]]
        assert logprobs == whole["logprobs"] == holder["logprobs"]
    return item


def message_of(events):
    """Add up a stream's events. A call whose input is not JSON keeps it as `partial_json`."""
    events = [checked(RawMessageStreamEvent, x) for x in events if x["type"] != "ping"]
    start, *middle, end, stop = events
    assert (end["type"], stop["type"]) == ("message_delta", "message_stop")
    blocks, is_open = [], False
    for event in middle:
        assert is_open != (event["type"] == "content_block_start")
        is_open = event["type"] != "content_block_stop"
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif is_open:
            ((key, piece),) = (item for item in event["delta"].items() if item[0] != "type")
            blocks[-1][key] = blocks[-1].get(key, "") + piece
        assert event["index"] == len(blocks) - 1
    assert not is_open
    for block in blocks:
        if "partial_json" in block and end["delta"]["stop_reason"] == "tool_use":
            block["input"] = json.loads(block.pop("partial_json"))
    return {**start["message"], **end["delta"], "content": blocks, "usage": end["usage"]}
