"""What the page keeps, and what it lets go: results, keys, errors and the gateway's state."""

import threading

import pytest
from playwright.sync_api import expect

from tests.support.agents import SessionClient
from tests.support.engines.scripted import END, FOREVER, entry, playing, scripted_gateway
from tests.support.http import user
from tests.support.inspector import (
    facts,
    finished,
    give_key,
    run,
    start,
    switch_to,
    tokens,
    visit,
    visit_with_key,
)
from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import Status, Step

ONE_TOKEN = Step((1000,), (entry(1000, 5),))
KEY = {"name": "a", "key": "sk-right"}


def replicas(names):
    return [{"name": name} for name in names]


def poll(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_each_tab_keeps_its_result_and_its_error(page):
    with scripted_gateway(replicas("ab")) as gateway:
        session = SessionClient(gateway)
        session.chat(user("Hello."), max_tokens=2)
        visit(page, gateway, max_tokens=3)
        switch_to(page, "Session", session=session.card["id"])
        shown = {}
        for tab in ("Complete", "Chat", "Score", "Compare", "Session"):
            switch_to(page, tab)
            expect(tokens(page)).to_have_count(0)
            run(page)
            expect(tokens(page).first).to_be_visible()
            shown[tab] = page.locator("#result").text_content()
        for tab, text in shown.items():
            switch_to(page, tab)
            assert page.locator("#result").text_content() == text
        switch_to(page, "Session", session="unknown")
        run(page)
        for tab, errors in [("Score", 0), ("Session", 1)]:
            switch_to(page, tab)
            expect(page.get_by_role("alert")).to_have_count(errors)


def test_a_run_goes_on_behind_another_tab(page, scripted):
    may_end = threading.Event()
    scripted.engine.script = playing(ONE_TOKEN, may_end.is_set, ONE_TOKEN, END)
    visit(page, scripted)
    start(page)
    expect(tokens(page)).to_have_count(1)
    switch_to(page, "Score")
    page.keyboard.press("Escape")
    expect(page.locator("#tab-complete.running")).to_be_visible()
    may_end.set()
    expect(page.locator(".running")).to_have_count(0)
    assert tokens(page).count() == 0
    switch_to(page, "Complete")
    assert (tokens(page).count(), facts(page.locator("#result"))["Finish"]) == (2, "length")


def test_esc_closes_the_box_then_the_copied_request_and_only_then_stops(page, scripted):
    scripted.engine.script = playing(ONE_TOKEN, FOREVER)
    visit(page, scripted)
    start(page)
    page.get_by_role("button", name="Copy as curl").click()
    tokens(page).first.focus()
    things = [page.locator(each) for each in ("#tooltip", "#snippet", "#working")]
    for at, thing in enumerate(things):
        assert all(each.is_visible() for each in things[at:])
        page.keyboard.press("Escape")
        expect(thing).to_be_hidden()


def test_a_wrong_key_does_not_replace_a_working_one(page):
    with scripted_gateway(api_keys=[KEY]) as gateway:
        visit_with_key(page, gateway, "sk-right")
        page.get_by_role("button", name="API key").click()
        give_key(page, "sk-wrong")
        expect(page.get_by_role("dialog")).to_contain_text("not one of")
        page.keyboard.press("Escape")
        visit(page, gateway, max_tokens=3)
        run(page)
        expect(tokens(page)).to_have_count(3)


def test_the_error_of_a_missing_key_goes_when_one_is_given(page):
    with scripted_gateway(api_keys=[KEY]) as gateway:
        page.goto(gateway.url)
        page.get_by_role("button", name="Cancel").click()
        start(page)
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("alert")).to_contain_text("key")
        page.get_by_role("button", name="API key").click()
        give_key(page, "sk-right")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#gateway-problem")).to_be_empty()


def test_a_frozen_gateway_is_not_answering_until_it_thaws(page, scripted):
    page.clock.install()
    visit(page, scripted, max_tokens=3)
    held = []
    page.route("**/v1/**", lambda route: held.append(route))
    start(page)
    with page.expect_request("**/v1/models"):
        page.clock.fast_forward(10_000)
    page.clock.fast_forward(5_000)
    expect(page.locator("aside")).to_contain_text("does not answer")
    expect(page.locator(".state")).to_have_count(0)
    expect(page.get_by_role("status")).to_contain_text("does not answer")
    next(each for each in held if each.request.method == "POST").continue_()
    page.unroute_all()
    expect(tokens(page)).to_have_count(3)
    expect(page.locator(".state")).to_have_text("ready")
    expect(page.locator("aside")).not_to_contain_text("does not answer")


@pytest.mark.parametrize("tab", ["Score", "Session"])
def test_the_error_of_a_gateway_that_was_away_goes_when_it_is_back(page, scripted, tab):
    visit(page, scripted, "Session", session="any")
    switch_to(page, tab)
    page.route("**/*", lambda route: route.abort())
    run(page)
    expect(page.locator("aside")).to_contain_text("does not answer")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.unroute_all()
    poll(page)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_error_of_a_replica_that_was_down_goes_when_that_one_is_ready(page):
    with scripted_gateway(replicas("ab")) as gateway:
        for engine in gateway.engines.values():
            engine.status = Status("down", "it died")
        visit(page, gateway)
        page.locator("[name=replica]").select_option("b")
        run(page)
        for ready, (engine, errors) in enumerate(
            zip(gateway.engines.values(), [1, 0], strict=True)
        ):
            engine.status = Status("ready")
            poll(page)
            expect(page.locator(".state.ready")).to_have_count(ready + 1)
            assert page.get_by_role("alert").count() == errors


def test_an_edit_drops_an_error_unless_it_says_why_the_result_is_cut_short(page, scripted):
    visit(page, scripted, alternatives=9999)
    run(page)
    expect(page.get_by_role("alert")).to_contain_text("9999")
    page.get_by_label("Alternatives").fill("5")
    expect(page.get_by_role("alert")).to_be_hidden()
    scripted.engine.script = playing(ONE_TOKEN, EngineError("it fell over"))
    run(page)
    page.get_by_label("Alternatives").fill("4")
    expect(page.get_by_role("alert")).to_contain_text("it fell over")


def test_a_trajectory_that_could_not_be_fetched_can_be_asked_for_again(page, scripted):
    session = SessionClient(scripted)
    for text in ("Hello.", "Goodbye."):
        session.chat(user(text), max_tokens=2)
    visit(page, scripted, "Session", session=session.card["id"])
    run(page)
    more = page.get_by_role("button", name="Show the next trajectory")
    page.route("**/detokenize", lambda route: route.abort(), times=1)
    more.click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    more.click()
    expect(page.locator("#result h3")).to_have_text(["Trajectory 1", "Trajectory 2"])
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(tokens(page.get_by_role("listbox").last).first).to_be_focused()


def test_a_key_with_one_open_request_can_compare_and_run_over_a_run(page):
    with scripted_gateway(replicas("ab"), api_keys=[KEY | {"max_concurrency": 1}]) as gateway:
        may_end, first = threading.Event(), gateway.engines["a"]

        async def held(job):
            async for step in playing(may_end.is_set)(job):
                yield step
            async for step in first.count_up(job):
                yield step

        first.script = held
        visit_with_key(page, gateway, "sk-right")
        switch_to(page, "Compare")
        asked = []
        page.on("request", lambda sent: sent.post_data and asked.append(sent.post_data_json))
        for _ in range(2):
            with page.expect_request("**/v1/logprobs"):
                start(page)
            expect(page.get_by_role("status")).to_have_text("Scoring on org/smol@a (1 of 2)")
        assert {each["model"] for each in asked} == {"org/smol@a"}
        may_end.set()
        finished(page)
        assert page.locator(".pair h3").all_text_contents() == ["a", "b"]


def test_compare_never_has_one_replica_on_both_sides(page):
    def pair():
        return "".join(page.locator(f"[name={name}]").input_value() for name in ("base", "against"))

    def without_c(route):
        listed = route.fetch().json()
        del listed["data"][0]["replicas"][2]
        route.fulfill(json=listed)

    with scripted_gateway(replicas("abc")) as gateway:
        visit(page, gateway, "Compare")
        assert pair() == "ab"
        for menu, name, expected in [("base", "b", "ba"), ("against", "b", "ab")]:
            page.locator(f"[name={menu}]").select_option(name)
            assert pair() == expected
        page.locator("[name=base]").select_option("c")
        page.locator("[name=against]").select_option("a")
        page.route("**/v1/models", without_c)
        poll(page)
        expect(page.locator("#replicas li")).to_have_count(2)
        assert pair() == "ba"
        page.unroute_all(behavior="wait")


@pytest.mark.parametrize("tab", ["Complete", "Chat"])
def test_a_stream_that_moved_says_so(page, tab):
    with scripted_gateway(replicas("ab")) as gateway:
        gateway.engines["a"].script = playing(ONE_TOKEN, EngineError("it fell over"))
        visit(page, gateway, tab, max_tokens=4)
        run(page)
        expect(page.get_by_role("note")).to_contain_text("moved from a to b")
        assert (tokens(page).count(), facts(page.locator("#result"))["Replica"]) == (4, "a → b")
