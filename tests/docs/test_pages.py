"""What can be checked of the docs without an engine."""

import json
import re
import shlex
import tomllib

import pytest
import yaml
from typer.testing import CliRunner

from tests.support.pages import FENCE, PAGES, blocks, commands, last_step_of
from tokenport.cli import launch
from tokenport.cli.commands import app
from tokenport.config.yaml_file import load_config
from tokenport_adapters.registry import ENTRY_POINT_GROUP

pytestmark = pytest.mark.quick

RUN_ON_A_GATEWAY = {"curl", "echo", "export", "lm_eval", "tokenport"}
# In tests/install, tests/deploy and, for the trainer, tests/control.
RUN_ELSEWHERE = {"pip", "docker", "helm", "cd", "python"}
NOT_RUN = {"guidellm"}
VARIABLES = ("ADMIN_KEY", "TEAM_A_KEY", "VALKEY_PASSWORD")

REMOTE_MODEL = "models: {smol: {source: org/smol, replicas: [{engine: vllm, url: 'http://a:1'}]}}"


def prose(file):
    return FENCE.sub("", file.read_text())


def all_commands():
    scripts = [script for page in PAGES for _, script in blocks(page, "sh")]
    return [words for script in scripts for _, words in commands(script)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(PAGES[page])):
        path, _, anchor = link.partition("#")
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles], (
                link
            )


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.+?)\.md\)", PAGES["README"].read_text(), re.MULTILINE)
    assert sorted([*listed, "README"]) == sorted(PAGES)


def test_no_example_is_of_a_kind_that_the_tests_leave_out():
    programs = {next(word for word in words if "=" not in word) for words in all_commands()}
    assert programs <= {"make", *RUN_ON_A_GATEWAY, *RUN_ELSEWHERE, *NOT_RUN}
    languages = {each for file in PAGES.values() for each, _ in FENCE.findall(file.read_text())}
    assert languages <= {"", "sh", "python", "yaml", "json", "toml", "mermaid"}


def in_language(language):
    # The YAML of evaluation is lm-eval's, and runs with that page.
    pages = [page for page in PAGES if page != "evaluation"]
    cases = [pytest.param(text, id=page) for page in pages for _, text in blocks(page, language)]
    return pytest.mark.parametrize("block", cases)


@in_language("yaml")
def test_every_config_is_valid(block, tmp_path, monkeypatch):
    given = yaml.safe_load(block)
    for name in VARIABLES:
        monkeypatch.setenv(name, name)
    rest = {"replicas": given} if isinstance(given, list) else {}
    whole = {"models": {"smol": {"source": "org/smol", **rest}}, **({} if rest else given)}
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(whole))
    assert load_config(file).models.keys() == whole["models"].keys()


@in_language("toml")
def test_the_entry_point_is_the_one_that_engines_are_found_by(block):
    assert list(tomllib.loads(block)["project"]["entry-points"]) == [ENTRY_POINT_GROUP]


@in_language("json")
def test_every_reply_is_json(block):
    assert [json.loads(value) for value in re.split(r"\n(?=\{)", block)]


@pytest.mark.parametrize(
    "words",
    [each for each in all_commands() if each[0] == "make" or each[:2] == ["tokenport", "serve"]],
    ids=shlex.join,
)
def test_every_make_target_exists_and_every_way_to_serve_is_accepted(words, tmp_path, monkeypatch):
    if words[0] == "make" and (words := last_step_of(words))[1] != "serve":
        return
    served = []
    monkeypatch.setattr(launch, "launch", lambda config, *_: served.append(config))
    monkeypatch.chdir(tmp_path)
    for name in (word for word in words if word.endswith(".yaml")):
        (tmp_path / name).write_text(REMOTE_MODEL)
    result = CliRunner().invoke(app, [word for word in words[1:] if word != "&"])
    assert (result.exit_code, len(served)) == (0, 1), result.output
