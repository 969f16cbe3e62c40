"""What the page shows of real engines, against transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.agents import SessionClient
from tests.support.gateway import attached
from tests.support.http import joined, user
from tests.support.inspector import alternatives, facts, number, run, tokens, visit
from tests.support.parts import SMOL, gguf
from tests.support.references.forward_pass import TEXTS, assert_close, reference, tokenizer


@pytest.fixture(scope="module")
def gateway():
    replicas = [{"name": kind, "source": str(gguf(SMOL, kind))} for kind in ("f32", "q8_0")]
    with attached(*replicas) as gateway:
        yield gateway


def test_a_completion_is_shaded_by_its_logprobs_and_shows_alternatives_on_hover(page, gateway):
    prompt = "The three largest cities in France are"
    visit(page, gateway, prompt=prompt, temperature=0, max_tokens=40)
    page.locator("[name=replica]").select_option("f32")
    run(page)
    ids = tokenizer(SMOL).encode(prompt)
    output = reference(SMOL).greedy(ids, 40)
    rows = reference(SMOL).logprobs(ids + output)[len(ids) - 1 : -1]
    assert page.get_by_role("listbox").text_content().replace("↵", "") == (
        tokenizer(SMOL).decode(ids + output)
    )
    shades = tokens(page).evaluate_all(
        "all => all.map(t => t.style.getPropertyValue('--surprise'))"
    )
    assert_close(np.square(list(map(float, shades))), rows.max(-1) / -10)
    tokens(page).nth(2).hover()
    likeliest = np.argsort(-rows[2])[:5]
    names, values = zip(*alternatives(page), strict=True)
    assert list(map(json.loads, names)) == [tokenizer(SMOL).decode(each) for each in likeliest]
    assert_close(values, rows[2][likeliest])


def test_a_chat_goes_on_from_its_reply(page, gateway):
    visit(page, gateway, "Chat", temperature=0)
    page.get_by_label("Message").fill("What is the capital of France?")
    run(page)
    assert "".join(tokens(page).all_text_contents()) == "The capital of France is Paris.<|im_end|>"
    page.keyboard.type("And of Italy?")
    with page.expect_request("**/chat/completions") as sent:
        run(page)
    ids = tokenizer(SMOL).encode("The capital of France is Paris.<|im_end|>")
    assert sent.value.post_data_json["messages"][1]["token_ids"] == ids
    expect(page.get_by_label("Message").nth(1)).to_have_value("The capital of France is Paris.")
    expect(page.get_by_role("listbox")).to_contain_text("Rome")
    expect(page.locator("#messages")).not_to_contain_text("as text")


def test_a_text_is_scored_with_its_perplexity_and_no_character_is_split(page, gateway):
    text = TEXTS[0] + "\n" + TEXTS[2]
    visit(page, gateway, "Score", text=text)
    page.locator("[name=replica]").select_option("f32")
    run(page)
    scores = reference(SMOL).scores(tokenizer(SMOL).encode(text))
    shown = facts(page.locator("#result"))
    assert number(shown["Perplexity"]) == pytest.approx(np.exp(-scores.mean()), rel=1e-3)
    assert_close(number(shown["Sum of logprobs"]), scores.sum(), 0.01)
    assert (shown["Scored"], shown["Replica"]) == (f"{len(scores)} of {len(scores) + 1}", "f32")
    assert "".join(tokens(page).all_text_contents()).replace("·", "").replace("↵", "") == text


def test_two_replicas_stand_side_by_side_with_the_difference_at_each_token(page, gateway):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 1120, "height": 900})
    visit(page, gateway, "Compare", text=TEXTS[3])
    run(page)
    exact = reference(SMOL).scores(tokenizer(SMOL).encode(TEXTS[3]))
    (quantised,) = gateway.score(model="smol@q8_0", prompt=TEXTS[3])
    differences = np.array(quantised["logprobs"][1:]) - exact
    assert page.locator(".pair h3").all_text_contents() == ["f32", "q8_0"]
    largest = abs(differences).max()
    assert_close(number(facts(page.locator("#result"))["Largest absolute difference"]), largest)
    bars = page.locator(".bars").get_attribute("d").split("v")[1:]
    assert_close([-float(bar.split("h")[0]) * largest for bar in bars], differences)

    plot = page.get_by_role("img", name="q8_0 minus f32")
    plot.hover(position={"x": plot.bounding_box()["width"] * 3.5 / (len(exact) + 1), "y": 10})
    assert page.locator(".token.current").all_text_contents() == [" France"] * 2
    note = page.get_by_role("tooltip").locator("p").last.text_content()
    assert_close(number(note.removeprefix("q8_0 minus f32: ")), differences[2])
    cards = [facts(card) for card in page.locator("#replicas li").all()]
    assert [(each["Precision"], each["Version"]) for each in cards] == [("f32", "0"), ("q8_0", "0")]


@pytest.mark.parametrize("language", ["curl", "Python"])
@pytest.mark.parametrize("tab", ["Complete", "Chat", "Score"])
def test_a_copied_request_gives_what_the_page_shows(page, gateway, tab, language):
    visit(page, gateway, tab)
    page.locator("[name=replica]").select_option("f32")
    page.locator("textarea:visible").fill("""It's "$HOME" `id` \\n\n🦀 '''""")
    if tab != "Score":
        page.get_by_label("Seed").fill("7")
        page.get_by_label("Max tokens").fill("5")
    run(page)
    page.get_by_role("button", name=f"Copy as {language}").click()
    expect(page.locator("#snippet figcaption")).to_have_text("Copied:")
    code = page.evaluate("navigator.clipboard.readText()")
    program = ["sh", "-c", code] if language == "curl" else [sys.executable, "-c", code]
    printed = subprocess.check_output(program, text=True)
    if tab == "Score":
        values = json.loads(printed.replace("None", "null"))
        values = (values["data"][0]["logprobs"] if language == "curl" else values)[1:]
    else:
        lines = [line.removeprefix("data: ") for line in printed.splitlines() if "{" in line]
        found = joined(map(json.loads, lines))["logprobs"]
        values = found.get("token_logprobs") or [each["logprob"] for each in found["content"]]
    assert_close(number(facts(page.locator("#result"))["Sum of logprobs"]), sum(values))


def test_a_sessions_trajectories_are_shown_with_their_masks(page, gateway):
    session = SessionClient(gateway, sampling={"temperature": 0, "max_tokens": 12})
    session.model = "smol@f32"
    history = user("Name a <b>fruit</b>.")
    history += [session.chat(history)["message"], *user("Why that one?")]
    session.chat(history)
    session.chat(user("Hello."))
    first, second = session.trajectories()
    visit(page, gateway, "Session", session=session.card["id"])
    run(page)
    classes = tokens(page).evaluate_all("all => all.map(each => each.className)")
    assert [int("unscored" not in each) for each in classes] == first["loss_mask"]
    assert "Name a <b>fruit</b>." in "".join(tokens(page).all_text_contents())
    expected = reference(SMOL).scores(first["token_ids"]) @ first["loss_mask"][1:]
    assert_close(number(facts(page.locator("#result"))["Sum of logprobs"]), expected, 0.01)
    page.get_by_role("button", name="Show the next trajectory").click()
    expect(tokens(page)).to_have_count(len(first["token_ids"]) + len(second["token_ids"]))
