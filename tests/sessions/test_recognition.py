"""A session knows its own replies in a history that holds only their text."""

from itertools import pairwise

import pytest

from tests.support.agents import AGENTS, ChatAgent, SessionClient, sampled
from tests.support.chat import TOOLS, call_text, last_prompt, letter_by_letter, sampling, slowly
from tests.support.engines.scripted import FOREVER, entry, playing
from tests.support.http import CHAT, events, user, wait_until
from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer
from tokenport_adapters.protocol import Step

THOUGHT = "<think>\nRome is a city.\n</think>\n\n"
CALL = call_text("weather", city="Rome", days=1.0)
SAID = [THOUGHT + CALL, f"Wait.\n{CALL}\n{call_text('time')}", THOUGHT + "It is sunny."]


def will_say(gateway, text):
    gateway.engine.script = slowly(sampling(ids := [*letter_by_letter(text), 2], 7))
    return ids


def reply(text):
    return [{"role": "assistant", "content": text}]


@pytest.fixture
def session(qwen):
    return SessionClient(qwen)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("dialect", AGENTS)
def test_each_prompt_extends_the_last_though_only_text_comes_back(qwen, session, dialect, stream):
    agent, turns = AGENTS[dialect](session, TOOLS, stream=stream), []
    for question in ("Rome?", "And now?"):
        agent.say(question)
        for text in SAID:
            turns.append(will_say(qwen, text))
            agent.take_turn()
    assert agent.called == ["weather", "weather", "time"] * 2
    prompts = [job.prompt for job in qwen.engine.jobs]
    for (prompt, turn), (following, _) in pairwise(zip(prompts, turns, strict=True)):
        assert following[: len(prompt) + len(turn)] == prompt + turn
    traces, (trajectory,) = session.traces(), session.trajectories()
    assert [each["prompt_token_ids"] for each in traces] == prompts
    assert [each["completion_token_ids"] for each in traces] == turns
    assert [each["logprobs"] for each in traces] == [[-0.5] * len(turn) for turn in turns]
    assert [each["finish_reason"] for each in traces] == ["tool_calls", "tool_calls", "stop"] * 2
    assert trajectory["token_ids"] == prompts[-1] + turns[-1]
    assert sampled(trajectory) == [token for turn in turns for token in turn]
    assert trajectory["logprobs"] == [-0.5 * each for each in trajectory["loss_mask"]]
    assert trajectory["weight_versions"] == ["0"]
    assert last_prompt(qwen).count("<tool_response>\nSun\n</tool_response>") == 6


def test_without_a_session_the_same_agent_drifts(qwen):
    agent, ids = ChatAgent(qwen, TOOLS), will_say(qwen, CALL)
    agent.say("Rome?")
    assert agent.take_turn() and agent.take_turn()
    first, second = qwen.engine.jobs
    assert second.prompt[: len(first.prompt) + len(ids)] != first.prompt + ids


def test_the_agent_gets_no_ids_or_logprobs_that_it_did_not_ask_for(qwen, session):
    will_say(qwen, "Hi.")
    assert session.chat(user("a")) == qwen.chat(user("a"))


@pytest.mark.parametrize(
    "history",
    [
        user("a") + reply("Edited.") + user("b"),
        user("a") + reply("One") + user("b"),
        user("changed") + reply("One two.") + user("b"),
        user("b"),
        [*user("a"), {**reply("One two.")[0], "reasoning_content": "Mine."}, *user("b")],
        [*user("a"), {**reply("Edited.")[0], "token_ids": [50, 51]}, *user("b")],
    ],
    ids=["edited", "cut", "other question", "shortened", "other thought", "stale ids"],
)
def test_a_changed_history_starts_a_new_trajectory_with_what_was_sent(qwen, session, history):
    first = will_say(qwen, THOUGHT + "One two.")
    session.chat(user("a"))
    second = will_say(qwen, "Three.")
    session.chat(history)
    qwen.chat([{**message, "token_ids": None} for message in history])
    assert qwen.engine.jobs[1].prompt == qwen.engine.jobs[2].prompt
    assert list(map(sampled, session.trajectories())) == [first, second]


def test_a_branch_keeps_the_shared_tokens_but_not_their_loss(qwen, session):
    first = will_say(qwen, "One.")
    session.chat(user("a"))
    second = will_say(qwen, "Two.")
    session.chat(user("a") + reply("One.") + user("b"), n=2)
    session.chat(user("a") + reply("One.") + user("c"))
    found = session.trajectories()
    assert list(map(sampled, found)) == [first + second, second, second]
    start = qwen.engine.jobs[0].prompt + first
    assert [each["token_ids"][: len(start)] for each in found] == [start] * 3


def test_replies_with_one_text_are_told_apart_by_their_reasoning(qwen, session):
    turns = {}
    for thought in ("Left.", "Right."):
        turns[thought] = will_say(qwen, f"<think>\n{thought}\n</think>\n\nSame.")
        session.chat(user("a"))
    last = will_say(qwen, "End.")
    for thought in turns:
        session.chat([*user("a"), {**reply("Same.")[0], "reasoning_content": thought}, *user("b")])
    assert list(map(sampled, session.trajectories())) == [each + last for each in turns.values()]


def test_a_reply_that_was_cut_short_is_closed_in_the_next_prompt(qwen, session):
    will_say(qwen, "One two three.")
    text = session.chat(user("a"), stop=" thr")["message"]["content"]
    session.chat(user("a") + reply(text) + user("b"))
    assert len(session.trajectories()) == 1
    assert "One two thr<|im_end|>\n<|im_start|>user\nb" in last_prompt(qwen)


@pytest.mark.parametrize("echo", [False, True])
def test_a_text_prompt_that_goes_on_from_a_completion_keeps_its_ids(qwen, session, echo):
    qwen.engine.script = sampling(ids := letter_by_letter(" two three"))
    text = "One" + session.complete("One")["text"] + ", and"
    choice = session.complete(text, echo=echo)
    encode = tokenizer(SMOL).encode
    (trajectory,) = session.trajectories()
    assert trajectory["token_ids"] == encode("One") + ids + encode(", and") + ids
    assert sampled(trajectory) == ids * 2
    assert choice["text"] == text * echo + " two three"


def test_token_level_routes_are_recorded_by_the_header(qwen, session):
    qwen.http.headers["x-session-id"] = session.card["id"]
    try:
        qwen.post("/generate", input_ids=[5, 6], sampling_params={"max_new_tokens": 2})
        ids = [5, 6, 1000, 1001, 7]
        qwen.post("/inference/v1/generate", token_ids=ids, sampling_params={"max_tokens": 1})
    finally:
        del qwen.http.headers["x-session-id"]
    (trajectory,) = session.trajectories()
    assert (trajectory["token_ids"], trajectory["loss_mask"]) == ([*ids, 1000], [0, 0, 1, 1, 0, 1])


def test_a_stream_that_its_agent_leaves_is_recorded_as_aborted(qwen, session):
    qwen.engine.script = playing(Step((504,), (entry(504, 0),)), FOREVER)
    with session.open_stream(CHAT, messages=user("a")) as response:
        next(events(response))
    (trace,) = wait_until(session.traces)
    assert (trace["completion_token_ids"], trace["finish_reason"]) == ([504], "abort")
