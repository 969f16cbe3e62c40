"""A thin client that keeps replies as plain JSON."""

import json
import socket
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMPLETIONS, CHAT, LOGPROBS = "/v1/completions", "/v1/chat/completions", "/v1/logprobs"
ADMIN_KEY = "admin-secret"
# No proxy, and no certificates: loading them for each poll would take half a core.
LOOPBACK = {"trust_env": False, "verify": False}
_STREAMED_TEXTS = {"text", "content", "reasoning", "reasoning_content", "arguments"}


def wait_until(condition, seconds=60):
    """For what must happen eventually. The limit only turns a hang into a failure."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "gave up waiting"
        # Ever more rarely, or asking would slow down what it waits for.
        time.sleep(min(0.02 + waited / 20, 0.25))
    return result


def user(content):
    return [{"role": "user", "content": content}]


class Client:
    def __init__(self, url, model=None, key=None, keepalive=5):
        self.url, self.model = url, model
        limits = httpx.Limits(max_connections=None, keepalive_expiry=keepalive)
        self.http = httpx.Client(base_url=url, timeout=300, limits=limits, **LOOPBACK)
        if key:
            self.http.headers["authorization"] = f"Bearer {key}"

    def send(self, path, **fields):
        return self.http.post(path, json={"model": self.model, **fields})

    def post(self, path, **fields):
        response = self.send(path, **fields)
        _expect_success(response)
        return json.loads(response.text, parse_constant=_not_json)

    def complete(self, prompt, **fields):
        return self.post(COMPLETIONS, prompt=prompt, **fields)["choices"][0]

    def chat(self, messages, **fields):
        return self.post(CHAT, messages=messages, **fields)["choices"][0]

    def score(self, **fields):
        return self.post(LOGPROBS, **fields)["data"]

    def refused(self, path, status=400, **fields):
        response = self.send(path, **fields)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def open_stream(self, path, **fields):
        return self.http.stream("POST", path, json={"model": self.model, "stream": True, **fields})

    @contextmanager
    def abandon(self, path, **fields):
        """Sends a request, reads nothing of the reply, and hangs up at the end of the block."""
        body = json.dumps(fields)
        path = self.http.base_url.path.rstrip("/") + path
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.http.base_url.port)) as connection:
            connection.sendall((head + body).encode())
            yield

    def stream(self, path, **fields):
        with self.open_stream(path, **fields) as response:
            _expect_success(response)
            *chunks, last = events(response)
        assert last == "[DONE]", last
        return chunks

    def admin(self, path, key=ADMIN_KEY, method="POST", **body):
        headers = {"authorization": f"Bearer {key}".strip()}
        return self.http.request(method, f"/admin/{path}", headers=headers, json=body or None)

    def samples(self):
        """What /metrics holds, as Prometheus's own parser reads it."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the series with these labels."""
        named = [each for each in self.samples() if each.name == f"tokenport_{name}"]
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    def replicas(self, model):
        card = self.http.get(f"/v1/models/{model}").json()
        return {replica["name"]: replica for replica in card["replicas"]}


class Unsuccessful(AssertionError):
    def __init__(self, response):
        super().__init__(f"{response.status_code}: {response.read().decode()}")
        self.status_code, self.body = response.status_code, response.json()["error"]


def _expect_success(response):
    if response.status_code != 200:
        raise Unsuccessful(response)


def events(response):
    for line in response.iter_lines():
        if not line.startswith(":") and (data := line.removeprefix("data: ")):
            yield data if data == "[DONE]" else json.loads(data, parse_constant=_not_json)


def joined(chunks, index=0):
    """One choice's chunks added up, into the shape of an unstreamed choice."""
    total = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            if choice["index"] == index:
                _add(total, choice)
    if "delta" in total:
        message = total["message"] = {**total.pop("delta"), "refusal": None}
        assert message.pop("all_token_ids", message.get("token_ids")) == message.get("token_ids")
    return total


def _add(total, part):
    for key, value in part.items():
        if isinstance(value, dict):
            total[key] = total.get(key) or {}
            _add(total[key], value)
        elif key == "tool_calls":
            calls = total.setdefault(key, [])
            for call in value:
                calls += [{}] * (call["index"] == len(calls))
                _add(calls[call["index"]], call)
        elif key in total and (isinstance(value, list) or key in _STREAMED_TEXTS):
            total[key] = total[key] + value if total[key] and value else total[key] or value
        elif value is not None or key not in total:
            total[key] = value


def _not_json(name):
    raise AssertionError(f"{name} is not JSON")
