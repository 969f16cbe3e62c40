"""Adds to FastAPI's OpenAPI document the bodies and keys, which the routes handle themselves.

Run this module to print the document.
"""

import json
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from starlette.routing import BaseRoute

from tokenport.api.http.form import FORM_TYPE, FormFields
from tokenport.api.http.responses import EventStream, TextReply
from tokenport.api.http.route import GatewayRoute
from tokenport.api.routers import ROUTERS
from tokenport.params.validation import Fields

INFO: dict[str, Any] = {
    "title": "Tokenport",
    "version": version("tokenport"),
    "description": "One request means one thing, whichever engine answers. In a request, null "
    "means left out, and an unknown field is refused unless it is null.",
}
_REF = "#/components/schemas/"
_BEARER = {"type": "http", "scheme": "bearer"}
# The empty requirement stands for a gateway with no api_keys.
_SECURITY: dict[str, Any] = {
    "open": [{}],
    "key": [{"api_key": []}, {}],
    "key or admin": [{"api_key": []}, {"admin_key": []}, {}],
    "admin": [{"admin_key": []}],
}
_NOT_JSON = {EventStream: "text/event-stream", TextReply: "text/plain"}


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def document_of(app: FastAPI) -> dict[str, Any]:
    """Return the app's document, which also has any routes that were added to the app."""
    app.openapi_schema = app.openapi_schema or document(app.routes)
    return app.openapi_schema


def document(routes: Sequence[BaseRoute] = ()) -> dict[str, Any]:
    """Return the OpenAPI document of these routes, or by default of the gateway's routers."""
    routes = routes or [route for router in ROUTERS for route in router.routes]
    whole = get_openapi(**INFO, routes=routes)
    components = whole.setdefault("components", {})
    components.setdefault("securitySchemes", {}).update(api_key=_BEARER, admin_key=_BEARER)
    own = [route for route in routes if isinstance(route, GatewayRoute) and route.include_in_schema]
    bodies = [kind for route in own if (kind := route.endpoint.handler.body_type)]
    body_refs, definitions = models_json_schema(
        [(kind, "validation") for kind in bodies],
        ref_template=_REF + "{model}",
        schema_generator=_WithoutTitles,
    )
    schemas = components.get("schemas", {}) | definitions["$defs"]
    for route in own:
        (method,), handler = route.methods, route.endpoint.handler
        operation = whole["paths"][route.path_format][method.lower()]
        needed = operation.get("security", [{}])
        operation["security"] = [a | b for a in needed for b in _SECURITY[handler.access]]
        if handler.body_type:
            sent_as = FORM_TYPE if issubclass(handler.body_type, FormFields) else "application/json"
            body = operation.setdefault("requestBody", {"content": {sent_as: {}}})
            body["content"][sent_as]["schema"] = body_refs[handler.body_type, "validation"]
            body["required"] = not handler.body_type.may_be_empty
        if handler.query_type:
            operation.setdefault("parameters", []).extend(_query_parameters(handler.query_type))
        for status, response in operation["responses"].items():
            kinds = handler.reply_types if status == "200" else [handler.error_type]
            response["content"] = _content(kinds, schemas)
    components["schemas"] = dict(sorted(schemas.items()))
    return whole


def _query_parameters(kind: type[Fields]) -> list[dict[str, Any]]:
    fields = kind.model_json_schema(schema_generator=_WithoutTitles)["properties"]
    return [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]


def _content(kinds: Sequence[Any], schemas: dict[str, Any]) -> dict[str, Any]:
    """Describe a reply that has one of these types, and add the types to `schemas`."""
    as_json = [kind for kind in kinds if kind not in _NOT_JSON]
    refs, definitions = msgspec.json.schema_components(as_json, ref_template=_REF + "{name}")
    schemas |= definitions
    schema = refs[0] if len(refs) == 1 else {"oneOf": list(refs)}
    content = {"application/json": {"schema": schema}} if refs else {}
    return content | {_NOT_JSON[kind]: {} for kind in kinds if kind in _NOT_JSON}


if __name__ == "__main__":
    print(json.dumps(document(), indent=1))
