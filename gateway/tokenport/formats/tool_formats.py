"""The built-in formats of tool calls."""

from dataclasses import replace

from tokenport.formats.descriptions import ToolFormat

_OBJECT = '{"name": "{name}", "arguments": {arguments}}'
_OBJECT_WITH_ID = '{"name": "{name}", "arguments": {arguments}, "id": "{id}"}'


def _json_list(
    names: tuple[str, ...], opening: str, closing: str = "", *more_calls: str
) -> ToolFormat:
    return ToolFormat(names, (_OBJECT, *more_calls), f"{opening}[", ", ", f"]{closing}")


def _json_between(names: tuple[str, ...], opening: str, closing: str = "") -> ToolFormat:
    return ToolFormat(names, (f"{opening}{_OBJECT}{closing}",))


def _python_list(names: tuple[str, ...], opening: str = "", closing: str = "") -> ToolFormat:
    return ToolFormat(names, ("{name}{arguments}",), f"{opening}[", ", ", f"]{closing}", "python")


def _invoke(
    names: tuple[str, ...], opening: str, closing: str, prefix: str = "", hint: str = ""
) -> ToolFormat:
    call = f'<{prefix}invoke name="{{name}}">\n{{arguments}}\n</{prefix}invoke>'
    argument = f'<{prefix}parameter name="{{key}}"{hint}>{{value}}</{prefix}parameter>\n'
    return ToolFormat(
        names, (call,), f"{opening}\n", "\n", f"\n{closing}", "elements", arguments=(argument,)
    )


def _dsml(name: str, section: str, prefix: str = "｜DSML｜") -> ToolFormat:
    hint = ' string="{is_string}"'
    return _invoke((name,), f"<{prefix}{section}>", f"</{prefix}{section}>", prefix, hint)


def _key_and_value(names: tuple[str, ...], tag: str, after_name: str = "") -> ToolFormat:
    """Return GLM's format, with each tag's name put in place of the `%s` in `tag`."""
    call, key, value = (tag % name for name in ("tool_call", "arg_key", "arg_value"))
    return ToolFormat(
        names,
        (f"<{call}>{{name}}{after_name}\n{{arguments}}\n</{call}>",),
        syntax="elements",
        arguments=(f"<{key}>{{key}}</{key}>\n<{value}>{{value}}</{value}>\n",),
    )


def _in_section(form: ToolFormat, tag: str) -> ToolFormat:
    return replace(form, opening=f"<{tag}>\n", closing=f"\n</{tag}>")


_FUNCTION = "<function={name}>\n{arguments}\n</function>\n"
_QWEN3_CODER = ToolFormat(
    ("qwen3_coder", "qwen3_xml", "step3p5"),
    (f"<tool_call>\n{_FUNCTION}</tool_call>",),
    syntax="elements",
    arguments=("<parameter={key}>\n{value}\n</parameter>\n",),
    loose_calls=(f"{_FUNCTION}</tool_call>",),
)
_MIMO = replace(
    _QWEN3_CODER, names=("mimo",), arguments=("<parameter={key}>{value}</parameter>\n",)
)
_DEEPSEEK = ToolFormat(
    ("deepseek_v31",),
    ("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",),
    opening="<｜tool▁calls▁begin｜>",
    separator="",
    closing="<｜tool▁calls▁end｜>",
)
_HARMONY_TYPES = (" <|constrain|>json", " <|constrain|> json", " json", "")
_MINIMAX = "]<]minimax[>["
_PLAMO = "<|plamo:%s:plamo|>"

# Of the formats with one name, the last is used if the template writes none of them.
TOOL_FORMATS = (
    # JSON objects that hold the name and the arguments
    _json_between(
        ("hermes", "granite4", "qwen3_json", "ernie45"), "<tool_call>\n", "\n</tool_call>"
    ),
    _json_between(("longcat",), "<longcat_tool_call>\n", "\n</longcat_tool_call>"),
    _json_between(("internlm",), "<|action_start|><|plugin|>\n", "<|action_end|>"),
    _json_between(("granite-20b-fc",), "<function_call>\n"),
    _json_between(("gigachat3",), "<|message_sep|>\n\nfunction call<|role_sep|>\n"),
    _json_between(("gigachat3",), "<|function_call|>"),
    ToolFormat(
        ("llama3_json", "llama4_json"),
        ('{"name": "{name}", "parameters": {arguments}}',),
        separator="; ",
        parallel=False,
        end_tokens=("<|eom_id|>",),
    ),
    ToolFormat(("minimax",), (_OBJECT,), "<tool_calls>\n", "\n", "\n</tool_calls>"),
    ToolFormat(
        ("inkling",),
        ('{name}<|content_invoke_tool_json|>{"name":"{name}","args":{arguments}}<|end_message|>',),
        separator="<|message_model|>",
        loose_calls=('<|content_invoke_tool_json|>{"name":"{name}","args":{arguments}}',),
    ),
    # JSON lists of such objects
    replace(_json_list(("granite",), "<tool_call>"), template_markers=("with <tool_call>",)),
    replace(_json_list(("granite",), "<|tool_call|>"), template_markers=("<|tool_call|>",)),
    _json_list(("jamba", "hunyuan_a13b"), "<tool_calls>\n", "\n</tool_calls>", _OBJECT_WITH_ID),
    _json_list(("nemotron_json",), "<TOOLCALL>", "</TOOLCALL>"),
    _json_list(("phi4_mini_json",), "functools"),
    _json_list(("xlam",), ""),
    ToolFormat(
        ("apertus",), ('{"{name}": {arguments}}',), "<|tools_prefix|>[", ", ", "]<|tools_suffix|>"
    ),
    ToolFormat(
        ("cohere_command3", "cohere_command4"),
        ('{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": {arguments}}',),
        opening="<|START_ACTION|>[\n    ",
        separator=",\n    ",
        closing="\n]<|END_ACTION|>",
    ),
    ToolFormat(
        ("command_r",),
        ('{\n        "tool_name": "{name}",\n        "parameters": {arguments}\n    }',),
        opening="Action:\n```json\n[\n    ",
        separator=",\n    ",
        closing="\n]\n```",
    ),
    # A bare name, and then JSON
    ToolFormat(
        ("mistral",),
        ("[TOOL_CALLS]{name}[ARGS]{arguments}", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
        separator="",
        short_ids=True,
    ),
    replace(_json_list(("mistral",), "[TOOL_CALLS]\n", "", _OBJECT_WITH_ID), short_ids=True),
    replace(
        _DEEPSEEK,
        names=("deepseek_v3",),
        calls=(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
            "```json\n{arguments}\n```<｜tool▁call▁end｜>",
        ),
        separator="\n",
    ),
    _DEEPSEEK,
    ToolFormat(
        ("kimi_k2",),
        (
            "<|tool_call_begin|>functions.{name}:{index}"
            "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        ),
        opening="<|tool_calls_section_begin|>",
        separator="",
        closing="<|tool_calls_section_end|>",
        loose_calls=(
            "<|tool_call_begin|>{name}:{index}"
            "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        ),
        history_id="functions.{name}:{index}",
    ),
    ToolFormat(
        ("openai",),
        tuple(
            f"{header}{kind}<|message|>{{arguments}}"
            for header in (
                "<|channel|>commentary to=functions.{name}",
                " to=functions.{name}<|channel|>commentary",
            )
            for kind in _HARMONY_TYPES
        ),
        separator="<|end|><|start|>assistant",
        loose_calls=(
            "<|channel|>{any}to=functions.{name}{any}<|message|>{arguments}",
            "to=functions.{name}{any}<|message|>{arguments}",
        ),
        end_tokens=("<|call|>",),
    ),
    ToolFormat(
        ("functionary",),
        ("<function={name}>{arguments}</function>",),
        separator="",
        end_tokens=("<|eom_id|>",),
    ),
    ToolFormat(
        ("solar_open",),
        (
            "<|tool_call:begin|>{id}<|tool_call:name|>{name}"
            "<|tool_call:args|>{arguments}<|tool_call:end|>",
        ),
        opening="<|tool_calls|>",
        separator="",
        end_tokens=("<|calls|>",),
    ),
    ToolFormat(
        ("plamo3",),
        (
            f"{_PLAMO % 'begin_tool_request'}{_PLAMO % 'begin_tool_name'}{{name}}"
            f"{_PLAMO % 'end_tool_name'}{_PLAMO % 'begin_tool_arguments'}"
            "<|plamo:constrain|>json<|plamo:msg|>{arguments}"
            f"{_PLAMO % 'end_tool_arguments'}{_PLAMO % 'end_tool_request'}",
        ),
        opening=_PLAMO % "begin_tool_requests",
        separator="",
        closing=_PLAMO % "end_tool_requests",
    ),
    # Elements with bare text for values
    _QWEN3_CODER,
    _MIMO,
    replace(
        _MIMO,
        names=("seed_oss",),
        calls=(f"<seed:tool_call>\n{_FUNCTION}</seed:tool_call>",),
        loose_calls=(),
        python_values=True,
    ),
    replace(
        _key_and_value(("glm45", "glm47", "ling3", "poolside_v1"), "%s"),
        next_turn_tokens=("<|observation|>", "<|user|>"),
    ),
    _in_section(_key_and_value(("k2_horizon",), "ifm|%s"), "ifm|tool_calls"),
    _in_section(_key_and_value(("hy_v3",), "%s", "<tool_sep>"), "tool_calls"),
    _in_section(
        _key_and_value(("hy_v3",), "%s:opensource", "<tool_sep:opensource>"),
        "tool_calls:opensource",
    ),
    _in_section(_key_and_value(("hy_v4",), "%s"), "tool_calls"),
    _in_section(_key_and_value(("hy_v4",), "%s:opensource"), "tool_calls:opensource"),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v41", "calls", "｜DSML｜ "),
    _invoke(("minimax_m2",), "<minimax:tool_call>", "</minimax:tool_call>"),
    _invoke(("dots",), "<dots_function_call>", "</dots_function_call>"),
    ToolFormat(
        ("minimax_m3",),
        (f'{_MINIMAX}<invoke name="{{name}}">{{arguments}}{_MINIMAX}</invoke>',),
        opening=f"{_MINIMAX}<tool_call>\n",
        closing=f"\n{_MINIMAX}</tool_call>",
        syntax="elements",
        arguments=(f"{_MINIMAX}<{{key}}>{{value}}{_MINIMAX}</{{key}}>",),
        nested=True,
    ),
    ToolFormat(
        ("step3",),
        (
            '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{name}">\n'
            "{arguments}\n</steptml:invoke><｜tool_call_end｜>",
        ),
        opening="<｜tool_calls_begin｜>\n",
        closing="\n<｜tool_calls_end｜>",
        syntax="elements",
        arguments=('<steptml:parameter name="{key}">{value}</steptml:parameter>\n',),
    ),
    ToolFormat(
        ("kimi_k3",),
        ('<|open|>call tool="{name}" index="{index}"<|sep|>{arguments}<|close|>call<|sep|>',),
        opening="<|open|>tools<|sep|>",
        separator="",
        closing="<|close|>tools<|sep|>",
        syntax="elements",
        arguments=(
            '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
        ),
    ),
    ToolFormat(
        ("minicpm5",),
        ('<function name="{name}">{arguments}</function>',),
        syntax="elements",
        arguments=(
            '<param name="{key}"><![CDATA[{value}]]></param>',
            '<param name="{key}">{value}</param>',
        ),
        python_values=True,
    ),
    ToolFormat(
        ("muse_glimmer",),
        (
            ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n'
            "{arguments}\n</atem:invoke>\n</atem:function_calls>",
        ),
        separator="<|eom|><|start|>assistant",
        syntax="elements",
        arguments=('<atem:parameter name="{key}">{value}</atem:parameter>\n',),
    ),
    # Literals that are not JSON
    ToolFormat(
        ("gemma4",),
        ("<|tool_call>call:{name}{arguments}<tool_call|>",),
        separator="",
        syntax="gemma",
        quote='<|"|>',
        next_turn_tokens=("<|tool_response>",),
    ),
    ToolFormat(
        ("functiongemma",),
        ("<start_function_call>call:{name}{arguments}<end_function_call>",),
        separator="",
        syntax="gemma",
        quote="<escape>",
        next_turn_tokens=("<start_function_response>",),
    ),
    _python_list(("llama4_pythonic",), "<|python_start|>", "<|python_end|>"),
    _python_list(("pythonic", "llama4_pythonic")),
    replace(
        _python_list(("lfm2",), "<|tool_call_start|>", "<|tool_call_end|>"),
        template_markers=("<|tool_list_start|>", "List of tools: ["),
    ),
    ToolFormat(
        ("olmo3",), ("{name}{arguments}",), "<function_calls>", "\n", "</function_calls>", "python"
    ),
)
