import pytest

from tests.support.http import CHAT, COMPLETIONS, joined, user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import assert_close, reference, tokenizer

GREEDY = {"temperature": 0, "return_token_ids": True}


@pytest.mark.trained
def test_greedy_chat_equals_transformers_generate_and_reports_the_end_token(engine):
    messages = user("What is the capital of France?")
    prompt = tokenizer(SMOL).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    expected = reference(SMOL).greedy(prompt, 30)
    reply = engine.post(CHAT, messages=messages, logprobs=True, **GREEDY)
    (choice,) = reply["choices"]
    entries = choice["logprobs"]["content"]
    assert (reply["prompt_token_ids"], choice["token_ids"]) == (prompt, expected)
    assert (choice["finish_reason"], choice["stop_reason"], expected[-1]) == ("stop", None, 2)
    assert choice["message"]["content"] == tokenizer(SMOL).decode(expected[:-1])
    assert len(entries) == reply["usage"]["completion_tokens"] == len(expected)
    assert bytes(b for each in entries for b in each["bytes"]).decode() == tokenizer(SMOL).decode(
        expected
    )
    assert_close(
        [each["logprob"] for each in entries],
        reference(SMOL).scores(prompt + expected)[-len(expected) :],
    )
    assert choice["weight_version"] == "0"


def test_completions_have_their_own_shape_of_logprobs(engine):
    logprobs = engine.complete("Hello", logprobs=2, max_tokens=3, temperature=0)["logprobs"]
    assert set(logprobs) == {"tokens", "token_logprobs", "top_logprobs", "text_offset"}
    assert [len(values) for values in logprobs.values()] == [3] * 4
    rows = zip(
        logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
    )
    assert all(
        len(top) == 2 and top[token] == value == max(top.values()) for token, value, top in rows
    )


def test_ids_reach_the_engine_unmerged(engine):
    ids = tokenizer(SMOL).encode("he") + tokenizer(SMOL).encode("llo")
    assert ids != tokenizer(SMOL).encode("hello")
    choice = engine.complete(ids, max_tokens=3, **GREEDY)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (
        ids,
        reference(SMOL).greedy(ids, 3),
    )


def test_offsets_index_the_real_text_in_a_stream(engine):
    fields = {"echo": True, "logprobs": 0, "return_tokens_as_token_ids": True, "temperature": 0}
    choice = joined(engine.stream(COMPLETIONS, prompt="Héllo, the world", max_tokens=5, **fields))
    logprobs = choice["logprobs"]
    for label, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        piece = tokenizer(SMOL).decode([int(label.removeprefix("token_id:"))])
        assert choice["text"][offset : offset + len(piece)] == piece


@pytest.mark.trained
def test_ids_that_print_alike_stay_apart(engine):
    logprobs = engine.complete("🦀🦀🦀", logprobs=5, max_tokens=4, temperature=0)["logprobs"]
    assert [len(top) for top in logprobs["top_logprobs"]] == [5] * 4
    assert any(token.startswith("bytes:\\x") for token in logprobs["tokens"])


@pytest.mark.parametrize("prompt", ["龘 龘 龘 龘", "🦀🦀🦀"])
def test_a_stream_holds_what_the_whole_reply_does(engine, prompt):
    fields = {"prompt": prompt, "max_tokens": 9, "logprobs": 1, **GREEDY}
    whole, streamed = engine.complete(**fields), joined(engine.stream(COMPLETIONS, **fields))
    ids = reference(SMOL).greedy(tokenizer(SMOL).encode(prompt), 9)
    assert streamed["token_ids"] == whole["token_ids"] == ids
    assert streamed["text"] == whole["text"] == tokenizer(SMOL).decode(ids)
    for key in ("tokens", "text_offset"):
        assert streamed["logprobs"][key] == whole["logprobs"][key]
    assert_close(streamed["logprobs"]["token_logprobs"], whole["logprobs"]["token_logprobs"])


def test_text_is_whole_without_ids_or_logprobs_too(engine):
    ids = reference(SMOL).greedy(tokenizer(SMOL).encode("🦀🦀🦀"), 9)
    chunks = engine.stream(COMPLETIONS, prompt="🦀🦀🦀", max_tokens=9, temperature=0)
    assert joined(chunks)["text"] == tokenizer(SMOL).decode(ids)


@pytest.mark.trained
def test_a_piece_of_a_character_reports_its_own_bytes(engine):
    messages = [
        *user("Repeat this: 龘 龘 龘 龘 龘 龘"),
        {"role": "assistant", "content": "龘 龘 龘"},
    ]
    fields = {"continue_final_message": True, "logprobs": True, "max_tokens": 6, **GREEDY}
    choice = joined(engine.stream(CHAT, messages=messages, **fields))
    pieces = [bytes(each["bytes"]) for each in choice["logprobs"]["content"]]
    assert b"".join(pieces).decode(errors="replace") == tokenizer(SMOL).decode(choice["token_ids"])
    assert any(len(piece) == 1 and piece[0] > 127 for piece in pieces)


@pytest.mark.trained
def test_the_start_of_a_stop_string_never_leaks(engine):
    fields = {"prompt": "1 2 3 4", "stop": [" 6 7"], "max_tokens": 12, **GREEDY}
    for choice in (engine.complete(**fields), joined(engine.stream(COMPLETIONS, **fields))):
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (
            " 5",
            "stop",
            " 6 7",
        )
        assert tokenizer(SMOL).decode(choice["token_ids"]) == " 5 6 7"


@pytest.mark.trained
def test_a_held_tail_is_given_out_when_no_stop_string_comes(engine):
    chunks = engine.stream(
        COMPLETIONS, prompt="1 2 3 4", stop=[" 6 7"], max_tokens=4, temperature=0
    )
    assert (joined(chunks)["text"], joined(chunks)["finish_reason"]) == (" 5 6", "length")


@pytest.mark.trained
def test_a_stop_token_ends_the_output_and_is_reported(engine):
    six = tokenizer(SMOL).convert_tokens_to_ids("6")
    choice = engine.complete("1 2 3 4", stop_token_ids=[six], **GREEDY)
    assert (choice["text"], choice["stop_reason"], choice["token_ids"][-1]) == (" 5 ", six, six)


@pytest.mark.trained
def test_ignore_eos_samples_the_end_token_and_goes_on(engine):
    choice = engine.chat(
        user("What is the capital of France?"), ignore_eos=True, max_tokens=12, **GREEDY
    )
    assert 2 in choice["token_ids"][:-1]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (12, "length")


def test_max_tokens_zero_samples_nothing(engine):
    reply = engine.post(COMPLETIONS, prompt="Hello there", max_tokens=0, return_token_ids=True)
    choice = reply["choices"][0]
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [], "length")
    assert reply["usage"].pop("prompt_tokens_details") == {"cached_tokens": 0}
    assert reply["usage"] == {"prompt_tokens": 2, "completion_tokens": 0, "total_tokens": 2}


def test_the_usage_chunk_has_no_choice_and_counts_the_prompt_once(engine):
    fields = {"n": 2, "max_tokens": 3, "temperature": 0, "stream_options": {"include_usage": True}}
    *chunks, last = engine.stream(COMPLETIONS, prompt="1 2", **fields)
    assert last["choices"] == []
    assert last["usage"].pop("prompt_tokens_details")["cached_tokens"] < 3
    assert last["usage"] == {"prompt_tokens": 3, "completion_tokens": 6, "total_tokens": 9}
    assert joined(chunks, 0)["text"] == joined(chunks, 1)["text"] != ""


def test_a_prompt_one_token_too_long_is_refused_with_both_numbers(engine):
    length = engine.http.get("/v1/models/smol").json()["context_length"]
    error = engine.refused(COMPLETIONS, prompt=[504] * (length + 1), max_tokens=0)
    assert error["code"] == "context_length_exceeded"
    assert str(length) in error["message"]
    assert str(length + 1) in error["message"]


def test_the_metrics_count_what_usage_does_and_the_tokens_found_in_a_cache(engine):
    names = ["prompt_tokens", "generated_tokens", "prefix_cache_hit_tokens"]
    fields = {"prompt": [*range(2000, 2300)], "max_tokens": 3, "n": 2}
    engine.post(COMPLETIONS, **fields)
    before = [engine.metric(f"{name}_total") for name in names]
    usage = engine.stream(COMPLETIONS, **fields, stream_options={"include_usage": True})[-1][
        "usage"
    ]
    prompt, generated, hits = (
        engine.metric(f"{name}_total") - was for name, was in zip(names, before, strict=True)
    )
    assert (prompt, generated) == (300, usage["completion_tokens"])
    # Triton has no way to report them.
    assert hits == 0 if "triton" in engine.replicas("smol") else 256 <= hits <= 600
