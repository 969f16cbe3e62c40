"""The chat tab: its history, reasoning and tools."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.chat import TOOLS, call_text, function, letter_by_letter, sampling, saying
from tests.support.engines.scripted import FOREVER, entry, playing, scripted_gateway
from tests.support.inspector import finished, messages, run, start, tokens, visit
from tests.support.parts import SMOL, hub_model
from tests.support.references.forward_pass import tokenizer
from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import Step

QUESTION = ("user", "Why is the sky blue? Answer in one sentence.")
EMPTY = ("user", "")


def step(text):
    ids = tokenizer(SMOL).encode(text)
    return Step(tuple(ids), tuple(entry(token, 5) for token in ids))


def run_and_read(page):
    """Run, and return the messages that were sent."""
    with page.expect_request("**/chat/completions") as sent:
        run(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    return sent.value.post_data_json["messages"]


def give_tools(page, text):
    page.locator("summary").click()
    page.get_by_label("Tools").fill(text)


def test_a_reply_joins_the_history_and_the_engine_gets_its_very_ids_back(page, scripted):
    ids = [*letter_by_letter("Light\r\nbends."), 2]
    scripted.engine.script = sampling(ids)
    visit(page, scripted, "Chat")
    run(page)
    assert messages(page) == [QUESTION, ("assistant", "Light\nbends."), EMPTY]
    page.get_by_role("button", name="Add a message").click()
    page.keyboard.type("Why?")
    assert run_and_read(page)[1]["content"] == "Light\r\nbends."
    first, second = scripted.engine.jobs
    assert list(second.prompt[: len(first.prompt) + len(ids)]) == [*first.prompt, *ids]
    assert [role for role, _ in messages(page)] == ["user", "assistant"] * 2 + ["user"]


@pytest.mark.parametrize("edited", ["Light", "Dust bends."])
def test_an_edited_reply_goes_back_without_ids(page, scripted, edited):
    # The gateway cannot notice that a reply with no end token was shortened.
    scripted.engine.script = saying("Light bends.", ends=False)
    visit(page, scripted, "Chat")
    run(page)
    page.keyboard.type("Why?")
    expect(page.locator("#messages")).to_contain_text("with its 3 token ids")
    page.get_by_label("Message").nth(1).fill(edited)
    expect(page.locator("#messages")).to_contain_text("it was edited")
    assert run_and_read(page)[1] == {"role": "assistant", "content": edited}


def test_a_reply_goes_to_another_model_without_ids(page):
    model = {"source": str(hub_model(SMOL)), "replicas": [{"engine": "scripted"}]}
    with scripted_gateway(models={"one": model, "two": model}) as gateway:
        visit(page, gateway, "Chat", max_tokens=3)
        run(page)
        page.keyboard.type("Why?")
        page.get_by_label("Model").select_option("two")
        expect(page.locator("#messages")).to_contain_text("one wrote it")
        assert "token_ids" not in run_and_read(page)[1]


@pytest.mark.parametrize("stops", [True, False], ids=["by Esc", "by the next run"])
def test_a_stopped_reply_stands_before_a_message_that_was_typed_meanwhile(page, scripted, stops):
    scripted.engine.script = playing(step("Light bends"), FOREVER)
    visit(page, scripted, "Chat")
    start(page)
    expect(tokens(page)).to_have_count(2)
    page.get_by_role("button", name="Add a message").click()
    page.keyboard.type("Go on.")
    if stops:
        page.keyboard.press("Escape")
        finished(page)
    scripted.engine.script = saying("Yes.")
    assert run_and_read(page)[1]["token_ids"] == list(step("Light bends").ids)
    turns = [("assistant", "Light bends"), ("user", "Go on."), ("assistant", "Yes.")]
    assert messages(page) == [QUESTION, *turns, EMPTY]


def test_only_a_redo_that_works_replaces_a_reply(page, scripted):
    scripted.engine.script = saying("First.")
    visit(page, scripted, "Chat")
    run(page)
    run(page)
    expect(page.get_by_role("alert")).to_contain_text("next message")
    expect(page.get_by_role("listbox")).to_contain_text("First.")
    redo = page.get_by_role("button", name="Redo")
    for script, text in [
        (playing(step("Wrong"), EngineError("it fell over")), "First."),
        (saying("Second."), "Second."),
    ]:
        scripted.engine.script = script
        redo.click()
        finished(page)
        assert messages(page) == [QUESTION, ("assistant", text), EMPTY]
    assert len({tuple(job.prompt) for job in scripted.engine.jobs}) == 1
    page.keyboard.type("A redo would lose this.")
    expect(redo).to_be_disabled()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_reasoning_and_calls_are_shown_and_their_results_go_back(page, qwen, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 1120, "height": 1200})
    calls = [call_text("weather", city="Paris"), call_text("time")]
    qwen.engine.script = saying("<think>\nI must <b>ask</b>.\n</think>\n\n" + "\n".join(calls))
    visit(page, qwen, "Chat", max_tokens=200)
    give_tools(page, json.dumps(TOOLS))
    run(page)
    assert page.get_by_label("Reasoning").nth(1).input_value().strip() == "I must <b>ask</b>."
    assert json.loads(page.get_by_label("Calls weather").input_value()) == {"city": "Paris"}
    page.keyboard.type("Sunny")
    page.get_by_placeholder("The result of time").fill("Noon")
    qwen.engine.script = saying("It is a sunny noon.")
    _, reply, *results = run_and_read(page)
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (call["id"], text)
        for call, text in zip(reply["tool_calls"], ["Sunny", "Noon"], strict=True)
    ]
    first, second = qwen.engine.jobs
    assert "Gives the weather" in tokenizer(SMOL).decode(first.prompt)
    exact = [*first.prompt, *reply["token_ids"]]
    assert list(second.prompt[: len(exact)]) == exact

    page.get_by_label("Calls weather").fill('{"city": "Rome"}')
    page.get_by_role("button", name="Redo").click()
    finished(page)
    assert '{"city": "Rome"}' in tokenizer(SMOL).decode(qwen.engine.jobs[-1].prompt)
    expect(page.locator("#messages")).to_contain_text("it was edited")


@pytest.mark.parametrize(
    "text",
    ["<think>\nI must", call_text("weather", city="Paris")[:-20], call_text("time")[:-5]],
    ids=["in reasoning", "in arguments", "in a closing tag"],
)
def test_a_chat_goes_on_wherever_its_reply_was_stopped(page, qwen, text):
    qwen.engine.script = playing(step(text), FOREVER)
    visit(page, qwen, "Chat")
    give_tools(page, json.dumps(TOOLS))
    start(page)
    expect(tokens(page)).to_have_count(len(step(text).ids))
    page.get_by_role("button", name="Stop").click()
    finished(page)
    page.keyboard.type("Never mind.")
    qwen.engine.script = saying("Fine.")
    run_and_read(page)
    assert messages(page)[-2] == ("assistant", "Fine.")
    assert "Never mind." in tokenizer(SMOL).decode(qwen.engine.jobs[-1].prompt)


def test_a_reply_whose_ids_are_refused_goes_back_as_text_and_says_so(page, scripted):
    def with_other_ids(route):
        body = route.request.post_data_json
        if "token_ids" in (reply := body["messages"][1]):
            reply["token_ids"] = [1000]
        route.continue_(post_data=json.dumps(body))

    scripted.engine.script = saying("Light bends.")
    visit(page, scripted, "Chat")
    run(page)
    page.keyboard.type("Why?")
    page.route("**/chat/completions", with_other_ids)
    run_and_read(page)
    expect(page.locator("#messages li").nth(1)).to_contain_text("ids do not spell it")


def test_tools_must_be_json_and_are_copied_with_the_request(page, qwen):
    visit(page, qwen, "Chat", max_tokens=2)
    give_tools(page, "[{")
    run(page)
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    page.get_by_label("Tools").fill(json.dumps([function("find", near={"default": None})]))
    expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_role("button", name="Copy as Python").click()
    subprocess.check_output([sys.executable, "-c", page.locator("pre").text_content()])
    assert '"default": null' in tokenizer(SMOL).decode(qwen.engine.jobs[-1].prompt)
