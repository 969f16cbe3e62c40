"""Reads a request's body as multipart/form-data, in memory and within the limits."""

from collections.abc import Mapping
from typing import Any, get_origin

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from tokenport.api.http.body import Body, validate_body
from tokenport.config.schema import Config, Limits
from tokenport.errors import ApiError, over_limit, shorten
from tokenport.params.validation import BodyRules, Fields

FORM_TYPE = "multipart/form-data"
_MOST_PARTS = 256
_ROOM_FOR_FIELDS = 2**20


class FormFields(Fields):
    """The base model of a body that is sent as a form, with a sound file in its field `file`."""


def check_upload_size(headers: Mapping[str, str], limits: Limits) -> None:
    """Refuse a form whose length shows that its file is too large, before any of it is read."""
    if (size := int(headers.get("content-length", 0))) > limits.max_audio_bytes + _ROOM_FOR_FIELDS:
        what = f"file has {size} bytes with the rest of the form"
        raise over_limit(what, "max_audio_bytes", limits.max_audio_bytes, "file")


def parse_form(
    body: bytearray, headers: Mapping[str, str], kind: type[Body], config: Config
) -> Body:
    """Validate a form. A list's items repeat its name, with or without `[]` after it."""
    data: dict[str, Any] = {}
    for written, value, is_upload in _parts(body, headers.get("content-type", "")):
        name = written.partition("[")[0]
        field = kind.model_fields.get(name)
        annotation = field.annotation if field else None
        # Browsers send the fields that were left empty too.
        if not value and annotation is not bytes:
            continue
        if annotation is bytes and not is_upload and value.isascii():
            advice = f"With curl, write -F {name}=@FILE"
            raise ApiError(f"{name}: should be an uploaded file, but is text. {advice}.", name)
        given = value if annotation is bytes else _text(value, name)
        if get_origin(annotation) is list or annotation in (None, Any):
            data.setdefault(name, []).append(given)
        elif name in data:
            raise ApiError(f"{name}: is in the form twice.", name)
        else:
            data[name] = given
    limits = config.limits
    rules = BodyRules(
        config.unknown_fields == "ignore", limits.max_sequences, limits.max_json_objects
    )
    return validate_body(data, kind, rules, strict=False)


def _text(value: bytes, name: str) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        where = shorten(name)
        raise ApiError(f"{where}: is not UTF-8 text. A file goes in 'file'.", where) from None


def _parts(body: bytearray, content_type: str) -> list[tuple[str, bytes, bool]]:
    """Return each part's name and value, and whether it came as a file."""
    parts: list[tuple[str, bytes, bool]] = []
    ends: list[bool] = []

    def add(part: Field | File) -> None:
        if len(parts) == _MOST_PARTS:
            raise ValueError(f"it has more than {_MOST_PARTS} parts")
        if isinstance(part, File):
            part.file_object.seek(0)
        value = part.file_object.read() if isinstance(part, File) else part.value
        name = (part.field_name or b"").decode(errors="replace")
        parts.append((name, value or b"", isinstance(part, File)))

    try:
        kind, options = parse_options_header(content_type)
        if kind.lower() != FORM_TYPE.encode() or not (boundary := options.get(b"boundary")):
            raise ValueError(f"its Content-Type is '{shorten(content_type)}'")
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser(
            FORM_TYPE, add, add, lambda: ends.append(True), boundary, config=in_memory
        )
        parser.write(bytes(body))
        if not ends:
            raise ValueError("it ends before its last boundary")
    except ValueError as error:
        problem = shorten(str(error).rstrip("."), 200)
        raise ApiError(f"The body should be {FORM_TYPE}, and is not valid: {problem}.") from None
    return parts
