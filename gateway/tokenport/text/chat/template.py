"""A chat template, run in Jinja's sandbox with the helpers that transformers offers."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenport.errors import ApiError, shorten
from tokenport.text.budget import charge_budget

Message = dict[str, Any]

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0"})


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks assistant text for trainers and writes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's `tojson`, whose HTML escapes and sorted keys no model was trained on."""
    layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_list, **layout)


def _as_list(value: Any) -> list[Any]:
    """Let `tojson` take what filters such as `map` return."""
    if isinstance(value, Iterator):
        return list(value)
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answer `message.role` and `loop.first` as Jinja would, but without its slow checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates written for llama.cpp keep queues in lists.
        is_queue = type(obj) is list and attr in ("append", "extend", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.filters["from_json"] = json.loads
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """One compiled Jinja chat template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        tree = _ENVIRONMENT.parse(source)
        self._template = _ENVIRONMENT.from_string(source)
        # Use a plain dict: every rendering copies the globals, and Jinja's ChainMap is slow.
        self._template.globals = {**_ENVIRONMENT.globals, **special_tokens}
        self.variables = meta.find_undeclared_variables(tree)
        self.reserved_names = {"messages", "tools", "add_generation_prompt"}
        self.reserved_names |= {*_ENVIRONMENT.globals, *special_tokens}
        self.names_developer_role = any(
            node.value == "developer" for node in tree.find_all(nodes.Const)
        )

    def render(
        self, messages: list[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        charge_budget()
        context = {"tools": None, "documents": None, **variables}
        context["messages"] = messages
        context["add_generation_prompt"] = add_generation_prompt
        try:
            return self._template.render(context)
        except Exception as error:
            # A template is a program, so it can raise any exception on messages that it rejects.
            cause = shorten(str(error), 400)
            message = f"The model's chat template refused these messages: {cause}"
            raise ApiError(message, "messages", code="chat_template_error") from None
