"""A template's reach into its values, with Jinja's own sandbox as the reference."""

import pytest
from jinja2.exceptions import SecurityError, UndefinedError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenport.errors import ApiError
from tokenport.text.chat.template import ChatTemplate

pytestmark = pytest.mark.quick

MESSAGES = [{"role": "user", "content": None, "items": "a key", "_own": 1}, {"role": "tool"}]


def for_each_message(expression):
    return "{% for m in messages %}{{ " + expression + " }};{% endfor %}"


@pytest.mark.parametrize(
    "expression",
    [
        *("m.role", "m.content", "m.content is defined", "m.missing", "m._own"),
        *("m.items() | list", "m.get('role')", "m.__class__ is defined", "m.pop is defined"),
        *("loop.first", "loop.last", "loop.index", "loop.index0", "loop.revindex"),
    ],
)
def test_an_attribute_reads_as_in_jinjas_sandbox(expression):
    source = for_each_message(expression)
    expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=MESSAGES)
    assert ChatTemplate(source, {}).render(MESSAGES, False, {}) == expected


@pytest.mark.parametrize(
    "expression",
    ["m.__class__.__name__", "m.pop('role')", "m.missing.role", "loop._undefined.__name__"],
)
def test_what_jinjas_sandbox_refuses_is_refused_in_its_words(expression):
    source = for_each_message(expression)
    with pytest.raises((SecurityError, UndefinedError)) as expected:
        ImmutableSandboxedEnvironment().from_string(source).render(messages=MESSAGES)
    with pytest.raises(ApiError) as actual:
        ChatTemplate(source, {}).render(MESSAGES, False, {})
    assert str(expected.value) in actual.value.message
