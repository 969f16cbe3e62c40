"""`response_format` and `structured_outputs`: their types, and what each allows."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.http.json_reader import parse_object
from tokenport.errors import ApiError
from tokenport.params.validation import Fields, refusal
from tokenport.text.grammar.lark import LarkWriter

ANY_OBJECT = {"type": "object", "additionalProperties": True}
_Choices = Annotated[list[str], Field(min_length=1, max_length=4096, fail_fast=True)]


class NamedSchema(Fields):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """The schema is enforced either way."""


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise refusal("json_schema", "goes with the type json_schema, which needs it")
        return self

    @property
    def source(self) -> Any:
        """The constraint as it was sent."""
        return self.answer_schema()

    def answer_schema(self) -> dict[str, Any]:
        return self.json_schema.schema_ if self.json_schema else ANY_OBJECT


class StructuredOutputs(Fields):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    """A JSON schema."""
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    """Lark or GBNF."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("should have one of json, json_object, regex, choice and grammar")
        return self

    @property
    def source(self) -> Any:
        """The constraint as it was sent."""
        return self.json_ or self.regex or self.choice or self.grammar

    def write(self, writer: LarkWriter) -> str:
        """Return an expression for a constraint that is no schema. A `grammar` is Lark by now."""
        if self.regex is not None:
            return writer.regex(self.regex)
        if self.choice is not None:
            return writer.rule(" | ".join(map(writer.text, self.choice)))
        assert self.grammar is not None
        return writer.grammar(self.grammar)

    def answer_schema(self) -> dict[str, Any] | None:
        try:
            if isinstance(self.json_, str):
                return parse_object(self.json_.encode())
        except ApiError as error:
            cause = str(error).replace("The body", "The text").rstrip(".")[:300]
            message = f"structured_outputs cannot be read: {cause}."
            raise ApiError(message, "structured_outputs", code="invalid_grammar") from None
        return ANY_OBJECT if self.json_object else self.json_


class StructureFields(Fields):
    format_field: ClassVar[str] = "response_format"
    """What the dialect calls `response_format`."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def structure(self) -> tuple[str, ResponseFormat | StructuredOutputs] | None:
        """The name of the field that constrains the answer, and that field's value."""
        if self.response_format and self.response_format.type != "text":
            return self.format_field, self.response_format
        return ("structured_outputs", self.structured_outputs) if self.structured_outputs else None

    @property
    def constrained_by(self) -> str | None:
        """The field that puts the output under a grammar."""
        return self.structure[0] if self.structure else None

    @model_validator(mode="after")
    def _one_structure(self) -> Self:
        if self.structured_outputs and self.structure and self.structure[0] == self.format_field:
            message = f"cannot go with {self.format_field}; send one of them"
            raise refusal("structured_outputs", message)
        return self
