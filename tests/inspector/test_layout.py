"""Where things stand in the window, when a text or a list is long."""

import pytest
from playwright.sync_api import expect

from tests.support.agents import SessionClient
from tests.support.engines.scripted import scripted_gateway
from tests.support.http import user
from tests.support.inspector import alternatives, run, start, switch_to, tokens, visit

LONG = "The river rose all night.\n" * 60


@pytest.fixture(scope="module")
def gateway():
    replicas = [{"name": name, "options": {"context_length": 1024}} for name in "ab"]
    with scripted_gateway(replicas) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def session_id(gateway):
    session = SessionClient(gateway)
    session.chat(user(LONG), max_tokens=2)
    return session.card["id"]


def is_uncovered(locator):
    return locator.evaluate("""node => {
        const { left, top, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(left + width / 2, top + height / 2));
    }""")


def test_totals_stand_above_the_tokens_in_every_tab(page, gateway, session_id):
    visit(page, gateway, "Session", session=session_id)
    for tab in ("Session", "Complete", "Chat", "Score", "Compare"):
        switch_to(page, tab)
        run(page)
        lowest = max(each.bounding_box()["y"] for each in page.locator("#result dd").all())
        assert lowest < tokens(page).first.bounding_box()["y"]


@pytest.mark.parametrize("height", [720, 480])
@pytest.mark.parametrize("tab", ["Compare", "Session"])
def test_names_stay_in_view_and_do_not_cover_the_focus(page, gateway, session_id, tab, height):
    page.set_viewport_size({"width": 1120, "height": height})
    visit(page, gateway, tab, **({"text": LONG} if tab == "Compare" else {"session": session_id}))
    run(page)
    tokens(page).last.focus()
    names = page.locator("#result h3").all()
    assert [is_uncovered(each) for each in names] == [True] * (2 if tab == "Compare" else 1)
    page.keyboard.press("Home")
    assert is_uncovered(page.locator(".token:focus"))
    page.keyboard.press("End")
    expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("tab", ["Score", "Compare", "Session"])
def test_a_long_request_shows_that_it_is_working(page, gateway, session_id, tab):
    page.clock.install()
    visit(page, gateway, "Session", session=session_id)
    switch_to(page, tab)
    page.route(lambda url: "logprobs" in url or "trajectories" in url, lambda route: None)
    start(page)
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text(
        "Fetching" if tab == "Session" else "Scoring"
    )
    page.clock.fast_forward(3_000)
    expect(page.locator("#elapsed")).to_contain_text(" s")
    page.keyboard.press("Escape")
    expect(page.get_by_role("progressbar")).to_be_hidden()


@pytest.mark.parametrize(("width", "height"), [(1120, 720), (1120, 400), (380, 640), (380, 400)])
def test_a_box_of_20_alternatives_stays_in_the_window(page, gateway, width, height):
    page.set_viewport_size({"width": width, "height": height})
    visit(page, gateway, "Score", text=LONG, alternatives=20)
    run(page)
    box = page.get_by_role("tooltip")
    for at, block in [(1, "start"), (200, "end"), (130, "center")]:
        tokens(page).nth(at).evaluate("(node, block) => node.scrollIntoView({ block })", block)
        tokens(page).nth(at).focus()
        expect(box).to_be_in_viewport(ratio=1)
        if (width, height) == (380, 400):
            expect(box).to_contain_text(f"room for {len(alternatives(page))} of 20")
        else:
            assert len(alternatives(page)) == 20
