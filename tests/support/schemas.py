"""Schemas of a tool's argument, and values on both sides of each."""

_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
_TREE = {
    "type": "object",
    "properties": {"a": _COUNT, "more": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "required": ["a"],
    "additionalProperties": False,
}
ARGUMENT_SCHEMAS = [
    *(_TEXT, _COUNT, {"type": "number"}, {"type": "boolean"}, {"type": ["string", "null"]}),
    *({**_TEXT, **each} for each in ({"minLength": 2}, {"maxLength": 2}, {"format": "date"})),
    *({**_TEXT, "pattern": each} for each in ("^a+$", "b", r"^\d{3}$", "^.*b$")),
    {**_TEXT, "pattern": "^a+$", "maxLength": 2},
    {**_COUNT, "minimum": 4},
    {"enum": ["a", "007", 1, None]},
    {"const": "ab"},
    {"anyOf": [{**_COUNT, "maximum": 3}, {"type": "array", "items": _COUNT}]},
    {"type": "array", "items": _TEXT, "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [_COUNT, _TEXT], "items": False, "minItems": 2},
    {"type": "object", "additionalProperties": _COUNT},
    {"$ref": "#/$defs/tree"},
]
ARGUMENT_VALUES = [1, 8, 2.5, None, True, "", "b", "ab", "aaa", "a", "007", "é🦀", "2024-02-09"]
ARGUMENT_VALUES += ["2024-13-09", [], [1], ["a"], [1, "a"], ["a", "b", "c"], {}, {"a": 1}, {"b": 1}]
ARGUMENT_VALUES += [{"a": "x"}, {"a": 1, "more": [{"a": 2, "more": []}]}, {"a": 1, "more": [{}]}]

FORMAT_EXAMPLES = {
    **{"date": "2024-02-29", "time": "23:59:01.5+02:00", "date-time": "1999-12-31T00:00:00Z"},
    **{"duration": "P1DT12H", "hostname": "a-1.example.org", "email": "a.b+c@mail.example.com"},
    **{"uri": "postgres://me:pw@db:5432/a?b=%20#c", "uuid": "00000000-0000-0000-0000-000000000000"},
    **{f"uuid{n}": f"9f1c2d3e-aaaa-{n}bbb-8ccc-0123456789ab" for n in range(1, 9)},
    **{"ipv4": "10.0.0.255", "ipv6": "2001:db8::1", "ipvanyaddress": "::1"},
    **{"ipv4interface": "10.0.0.7/24", "ipv6interface": "::1/128", "ipvanyinterface": "1.2.3.4/8"},
    **{"ipv4network": "172.16.0.0/12", "base64": "aGk/Pw==", "base64url": "aGk_Pw=="},
}


def holding(schema):
    """The schema of a function whose one argument, `x`, has this schema."""
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    return parameters | {"additionalProperties": False, "$defs": {"tree": _TREE}}
