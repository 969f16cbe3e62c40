"""The conversion of input rows into API requests."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tokenport.batch.input.endpoints import BY_PATH, BY_TASK, MESSAGES, BatchEndpoint, endpoint_of
from tokenport.batch.input.rows import DEFAULT_COLUMNS, BadRow, InputRow, cell, fold, listed
from tokenport.batch.settings import BatchError, BatchSettings, BatchTask
from tokenport.errors import shorten

_LOW_PRIORITY = 1
_LENGTH_NAMES = {"max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"}


@dataclass(frozen=True, slots=True)
class RowRequest:
    """The API request for one row."""

    endpoint: BatchEndpoint
    body: dict[str, Any]
    is_plural: bool = False
    """Whether the row holds a list, so that its output is a list too, even of one item."""


def is_openai_line(value: Any) -> bool:
    """Return whether a row is a line in OpenAI's batch format.

    A table of web pages may have `url` and `body` too, but its body is text.
    """
    return isinstance(value, dict) and "url" in value and isinstance(value.get("body"), dict)


class RowRequestBuilder:
    """Builds each row's request from its content and the job's settings."""

    def __init__(self, settings: BatchSettings, column: str | None) -> None:
        self.settings, self._column = settings, column
        has_messages = column is not None and fold(column) == "messages"
        self._task = settings.task or (BatchTask.CHAT if has_messages else BatchTask.GENERATE)
        self._has_messages = has_messages

    def build(self, row: InputRow) -> RowRequest:
        """Return the row's request, or raise `BadRow`."""
        if row.problem:
            raise BadRow(row.problem)
        if is_openai_line(row.value) and self.settings.column is None:
            return self._from_openai_line(row.value)
        body = _content_fields(self._task, self._content(row.value))
        if (column := self.settings.continuation_column) is None:
            return self._request(BY_TASK[self._task], body)
        if not isinstance(row.value, dict):
            raise BadRow(f"The row has no columns, and so no '{column}'.")
        given = cell(row.value, column)
        is_plural = isinstance(given, list) and bool(given) and not _is_ids(given)
        body["continuations"] = given if is_plural else [given]
        for each in body["continuations"]:
            _check_text(each, "continuation")
        return self._request(BY_TASK[self._task], body, is_plural)

    def canary(self, endpoint: BatchEndpoint) -> RowRequest:
        """Return a request with the job's settings and a harmless prompt.

        If that fails too, no row is to blame.
        """
        task = endpoint.task
        (content,) = _content_fields(task, "Hello").values()
        body = {endpoint.content_field: content}
        if endpoint is MESSAGES:
            # That route has no default length.
            body["max_tokens"] = 1
        if self.settings.continuation_column is not None:
            body["continuations"] = [" there"]
        if (
            task is BatchTask.SCORE
            and {"tools", "chat_template_kwargs"} & self.settings.fields.keys()
        ):
            body["messages"] = _content_fields(BatchTask.CHAT, body.pop("prompt"))["messages"]
        request = self._request(endpoint, body)
        if task is BatchTask.SCORE and isinstance(start := request.body.get("start"), int):
            # A later start may suit the rows, but the canary's prompt is too short for it.
            request.body["start"] = min(start, 1)
        return request

    def _request(
        self, endpoint: BatchEndpoint, body: dict[str, Any], is_plural: bool = False
    ) -> RowRequest:
        fixed = {"model": self.settings.model, "priority": _LOW_PRIORITY}
        if not _LENGTH_NAMES.isdisjoint(self.settings.fields):
            body = {name: value for name, value in body.items() if name not in _LENGTH_NAMES}
        fields = self.settings.fields
        if (length := endpoint.length_field) and len(_LENGTH_NAMES & fields.keys()) == 1:
            fields = {length if name in _LENGTH_NAMES else name: fields[name] for name in fields}
        return RowRequest(endpoint, body | fixed | fields, is_plural)

    def _content(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if self._column is None:
            sought = f"The row has no column called any of {listed(DEFAULT_COLUMNS)}."
            raise BadRow(f"{sought} It has: {listed(value)}. Name one with --column.")
        content = cell(value, self._column)
        if self._has_messages and isinstance(content, str) and content.lstrip().startswith("["):
            # A table can hold a conversation only as JSON text.
            try:
                return msgspec.json.decode(content)
            except (msgspec.DecodeError, RecursionError):
                raise BadRow("The messages begin as a list, but are not valid JSON.") from None
        return content

    def _from_openai_line(self, line: dict[str, Any]) -> RowRequest:
        route, body, settings = str(line["url"]), line["body"], self.settings
        if (endpoint := endpoint_of(route)) is None:
            raise BadRow(f"The url {shorten(route)!r} is not one of {listed(BY_PATH)}.")
        if settings.task not in (None, endpoint.task):
            raise BadRow(f"The url is {route}, but --task is {settings.task}.")
        if str(method := line.get("method", "POST")).strip().upper() != "POST":
            raise BadRow(f"The method is {shorten(repr(method))}, and must be 'POST'.")
        if body.get("stream"):
            raise BadRow("The body asks for a stream, but a batch writes whole results.")
        if settings.continuation_column is not None:
            raise BadRow("A batch line is a whole request, and takes no --continuation-column.")
        if not settings.model_is_given and (named := body.get("model")) not in (
            None,
            settings.model,
        ):
            raise BatchError(
                f"a line names the model {shorten(repr(named))}, and the default is "
                f"'{settings.model}'. Say with --model which one is to run all lines."
            )
        lists = (body.get(name) for name in ("prompt", "input", "continuations"))
        is_plural = any(isinstance(each, list) and not _is_ids(each) for each in lists)
        # A list in the `input` of Responses is one conversation.
        return self._request(endpoint, body, is_plural and endpoint.task is not BatchTask.CHAT)


def _content_fields(task: BatchTask, content: Any) -> dict[str, Any]:
    if isinstance(content, list) and content and all(isinstance(each, dict) for each in content):
        if task not in (BatchTask.CHAT, BatchTask.SCORE):
            raise BadRow("The row holds messages, which need --task chat or --task score.")
        return {"messages": content}
    _check_text(content, "text")
    if task is not BatchTask.CHAT:
        return {BY_TASK[task].content_field: content}
    if _is_ids(content):
        raise BadRow("The row holds token ids, and a chat needs text or messages.")
    return {"messages": [{"role": "user", "content": content}]}


def _check_text(value: Any, what: str) -> None:
    # The gateway would take an empty prompt, and write from nothing.
    if value is None or value in ("", []):
        raise BadRow(f"The row's {what} is empty.")
    if not (isinstance(value, str) or _is_ids(value)):
        raise BadRow(f"The row's {what} is neither a string nor a list of token ids.")


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
