"""The gateway's routes, for tests that go through them all."""

from tokenport.api.http.form import FormFields
from tokenport.api.routers import ROUTERS

ROUTES = [route for router in ROUTERS for route in router.routes]
API_ROUTES = [route for route in ROUTES if route.include_in_schema]


def method_of(route):
    (method,) = route.methods
    return method


def takes_json(route):
    kind = route.endpoint.handler.body_type
    return bool(kind) and not issubclass(kind, FormFields)


def examples_of(route):
    if not route.openapi_extra:
        return []
    named = route.openapi_extra["requestBody"]["content"]["application/json"]["examples"]
    return [example["value"] for example in named.values()]
