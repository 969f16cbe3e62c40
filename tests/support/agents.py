"""Agents in each dialect that keep only text, as most frameworks do."""

import json

from tests.support.dialects import create_message, message_tool, respond, response_tool
from tests.support.http import CHAT, Client, joined, user


class SessionClient(Client):
    """A client whose calls go to a new session of a gateway."""

    def __init__(self, gateway, **settings):
        response = gateway.http.post("/sessions", json=settings)
        assert response.status_code == 200, response.text
        self.card = response.json()
        super().__init__(self.card["base_url"].removesuffix("/v1"), gateway.model)
        self.http.headers = gateway.http.headers

    def traces(self):
        return self.http.get("/traces").raise_for_status().json()["data"]

    def trajectories(self):
        return self.http.get("/trajectories").raise_for_status().json()["data"]


class TextAgent:
    """It drops the reasoning, and writes each call's arguments and id anew."""

    def __init__(self, client, tools, answer=lambda name: "Sun", stream=False, **fields):
        self.client, self.answer, self.stream = client, answer, stream
        self.fields = {"tools": list(map(self.tool, tools)), **fields}
        self.history, self.called = [], []

    def say(self, text):
        self.history += user(text)

    def take_turn(self):
        """Ask for a reply and answer its calls. Return whether it had any."""
        text, calls = self.ask()
        calls = [(f"mine_{len(self.called) + at}", *call) for at, call in enumerate(calls)]
        self.called += [name for _, name, _ in calls]
        self.history += self.written(text, calls)
        return bool(calls)


class ChatAgent(TextAgent):
    tool = staticmethod(dict)

    def ask(self):
        fields = {"messages": self.history, **self.fields}
        if self.stream:
            message = joined(self.client.stream(CHAT, **fields))["message"]
        else:
            message = self.client.chat(**fields)["message"]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        return message["content"], [(x["name"], json.loads(x["arguments"])) for x in functions]

    def written(self, text, calls):
        functions = {x: {"name": name, "arguments": _respelled(given)} for x, name, given in calls}
        listed = [{"id": x, "type": "function", "function": each} for x, each in functions.items()]
        yield {"role": "assistant", "content": text, "tool_calls": listed or None}
        for call_id, name, _ in calls:
            yield {"role": "tool", "tool_call_id": call_id, "content": self.answer(name)}


class ResponsesTextAgent(TextAgent):
    tool = staticmethod(response_tool)

    def ask(self):
        items = respond(self.client, self.stream, input=self.history, **self.fields)["output"]
        text = "".join(x["content"][0]["text"] for x in items if x["type"] == "message")
        return text, [(x["name"], json.loads(x["arguments"])) for x in items if "call_id" in x]

    def written(self, text, calls):
        if text or not calls:
            yield {"role": "assistant", "content": text}
        for call_id, name, given in calls:
            call = {"call_id": call_id, "name": name, "arguments": _respelled(given)}
            yield {"type": "function_call", **call}
        for call_id, name, _ in calls:
            yield {"type": "function_call_output", "call_id": call_id, "output": self.answer(name)}


class MessagesTextAgent(TextAgent):
    tool = staticmethod(message_tool)

    def ask(self):
        reply = create_message(self.client, self.stream, messages=self.history, **self.fields)
        text = "".join(block.get("text", "") for block in reply["content"])
        return text, [(x["name"], x["input"]) for x in reply["content"] if "input" in x]

    def written(self, text, calls):
        uses = [{"type": "tool_use", "id": x, "name": y, "input": z} for x, y, z in calls]
        yield {"role": "assistant", "content": [{"type": "text", "text": text}] * bool(text) + uses}
        if calls:
            results = [{"tool_use_id": x, "content": self.answer(name)} for x, name, _ in calls]
            yield {"role": "user", "content": [{"type": "tool_result", **x} for x in results]}


AGENTS = {"chat": ChatAgent, "responses": ResponsesTextAgent, "messages": MessagesTextAgent}


def _respelled(arguments):
    return json.dumps(dict(reversed(arguments.items())), indent=3)


def sampled(trajectory):
    """The ids in a trajectory's loss."""
    pairs = zip(trajectory["token_ids"], trajectory["loss_mask"], strict=True)
    return [token for token, counts in pairs if counts]
