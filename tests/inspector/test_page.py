"""The page's own behaviour, in front of a scripted engine."""

import os
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.chat import saying
from tests.support.engines.scripted import FOREVER, entry, playing, scripted_gateway
from tests.support.http import wait_until
from tests.support.inspector import alternatives, facts, finished, give_key, run, tokens, visit
from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import Logprob, Status, Step

MARKUP = """<img src=x onerror="document.title='run'"><script>alert(1)</script> &amp;"""
ONE_TOKEN = Step((1000,), (entry(1000, 5),))


def test_markup_in_a_prompt_an_output_an_error_or_a_status_stays_text(page, scripted):
    scripted.engine.script = saying(MARKUP, ends=False)
    visit(page, scripted, prompt=MARKUP, alternatives=0)
    run(page)
    expect(page.get_by_role("listbox")).to_have_text(MARKUP * 2)
    tokens(page).first.hover()
    assert alternatives(page) == [('"<"', -0.5)]
    scripted.engine.status = Status("down", MARKUP)
    run(page)
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    expect(page.locator("#replicas li")).to_contain_text(MARKUP)
    expect(page.locator(".state")).to_have_text("down")
    assert (page.locator("main img, aside img").count(), page.title()) == (0, "Tokenport inspector")


def test_tokens_show_as_they_come_and_stopping_ends_the_sequence(page, scripted):
    scripted.engine.script = playing(ONE_TOKEN, FOREVER)
    visit(page, scripted)
    page.keyboard.press("Control+Enter")
    expect(tokens(page)).to_have_count(1)
    assert scripted.engine.open == 1
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_contain_text("Stopped")
    assert facts(page.locator("#result"))["Finish"] == "stopped by you"
    wait_until(lambda: not scripted.engine.open)


def test_a_stream_that_fails_keeps_its_tokens_and_gets_the_cause_and_no_totals(page, scripted):
    scripted.engine.script = playing(ONE_TOKEN, EngineError("it fell over"))
    visit(page, scripted)
    run(page)
    expect(page.get_by_role("alert")).to_contain_text("it fell over")
    assert (tokens(page).count(), facts(page.locator("#result"))) == (1, {})


def test_an_impossible_token_makes_the_perplexity_infinite(page, scripted):
    scripted.engine.script = playing(Step(scores=(Logprob(float("-inf"), 9, []),), finish="length"))
    visit(page, scripted, "Score", text="The end", alternatives=0)
    run(page)
    assert facts(page.locator("#result"))["Perplexity"] == "∞"


def test_all_of_it_works_by_keyboard(page, scripted):
    def tab_to(target):
        for _ in range(20):
            page.keyboard.press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    page.goto(scripted.url)
    expect(page.locator("#replicas li")).to_be_visible()
    tab_to(page.get_by_role("tab", name="Complete"))
    for key in ("ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    tab_to(page.get_by_label("Text"))
    page.keyboard.press("Control+A")
    page.keyboard.type("one two three")
    page.keyboard.press("Control+Enter")
    finished(page)
    tab_to(tokens(page).first)
    expect(page.get_by_role("tooltip")).to_contain_text("no logprob")
    for key in ("End", "ArrowLeft"):
        page.keyboard.press(key)
    assert alternatives(page)[0] == ('" two"', -0.5)
    for key in ("Shift+Tab", "Tab"):
        page.keyboard.press(key)
    expect(tokens(page).nth(1)).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_it_asks_for_a_key_until_one_works_and_never_copies_it(page):
    with scripted_gateway(api_keys=[{"name": "a", "key": "sk-right"}]) as gateway:
        page.goto(gateway.url)
        for key, words in [("sk-wrong", "needs an API key"), ("sk-right", "not one of")]:
            expect(page.get_by_role("dialog")).to_contain_text(words)
            give_key(page, key)
        expect(page.locator(".state")).to_have_text("ready")
        visit(page, gateway, max_tokens=3)
        run(page)
        expect(tokens(page)).to_have_count(3)
        page.get_by_role("button", name="Copy as curl").click()
        command = page.locator("pre").text_content()
        assert "sk-right" not in command
        variables = {**os.environ, "TOKENPORT_API_KEY": "sk-right"}
        assert b"[DONE]" in subprocess.check_output(command, shell=True, env=variables)


def test_an_engine_that_gives_only_text_is_asked_for_no_more(page):
    lacks = ["logprobs", "top_logprobs", "return_token_ids", "prompt_logprobs"]
    with scripted_gateway([{"options": {"lacks": lacks}}]) as gateway:
        gateway.engine.script = playing(Step(text=" plain", count=1, finish="stop"))
        visit(page, gateway, prompt="Just")
        run(page)
        expect(page.get_by_role("listbox")).to_have_text("Just plain")
        assert facts(page.locator("#result"))["Logprobs"] == "none on this engine"


def test_a_gateway_that_has_gone_is_said_to_be_and_its_states_are_withdrawn(page):
    with scripted_gateway() as gateway:
        visit(page, gateway)
    run(page)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.locator("#replicas li")).to_have_count(0)


def test_one_replica_cannot_be_compared_with_itself(page, scripted):
    visit(page, scripted, "Compare")
    run(page)
    expect(page.get_by_role("alert")).to_contain_text("two different replicas")
    page.get_by_role("tab", name="Complete").click()
    expect(page.locator("[name=replica]")).to_have_value("")


def test_greedy_logprobs_are_called_raw_whatever_the_mode(page, scripted):
    visit(page, scripted, temperature=0)
    page.locator("[name=logprobs_mode]").select_option("processed")
    run(page)
    assert facts(page.locator("#result"))["Logprobs"] == "raw"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_systems_colours_and_fits_a_phone(page, scripted, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 380, "height": 1000})
    visit(page, scripted, "Chat")
    run(page)
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(colour[4:].split(",")[0]) < 128) == (scheme == "dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 380


@pytest.mark.parametrize("path", ["nothing.js", "..%2Fapp.py", "%2E%2E"])
def test_no_other_file_is_served(scripted, path):
    assert scripted.http.get(f"/inspector/{path}").status_code == 404
