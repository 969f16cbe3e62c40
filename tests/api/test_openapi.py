import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.parts import ROOT
from tests.support.routes import API_ROUTES, examples_of, takes_json
from tokenport.api.field_table import page
from tokenport.api.openapi import document

FILE = ROOT / "openapi" / "openapi.json"


def test_the_file_is_current_and_is_what_the_gateway_serves(scripted):
    assert json.loads(FILE.read_text()) == document(), "run `make generated`"
    assert scripted.http.get("/openapi.json").json() == document()


def test_the_table_of_fields_is_current():
    assert (ROOT / "docs" / "fields.md").read_text() == page(), "run `make generated`"


@pytest.mark.parametrize(
    ("path", "example"),
    [
        (route.path, example)
        for route in API_ROUTES
        for example in examples_of(route)
        if route.access != "admin" and route.path != "/v1/embeddings"
    ],
)
def test_every_example_works(transformers_gateway, path, example):
    assert transformers_gateway.send(path, **example).status_code == 200


@pytest.mark.parametrize("route", API_ROUTES, ids=lambda route: route.name)
def test_every_json_body_has_a_valid_example_for_the_docs_page_to_send(route):
    body_type, examples = route.endpoint.handler.body_type, examples_of(route)
    assert bool(examples) == takes_json(route)
    for example in examples:
        body_type.model_validate(example)


def test_generated_requests_cause_no_server_error_and_replies_fit_the_schema(scripted, tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = ["--url", scripted.url, "--checks", checks, "--seed", "1", "--max-examples", "20"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", FILE, *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-6000:]
    assert len(scripted.engine.jobs) > 50
