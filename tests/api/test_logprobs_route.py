import pytest

from tests.support.http import LOGPROBS, user


def masked(result):
    return [token for token, on in zip(result["tokens"], result["mask"], strict=True) if on]


def test_the_reply_has_the_documented_shape(scripted):
    top = {"id": 3575, "token": " capital", "bytes": list(b" capital"), "logprob": -0.5}
    result = {"object": "logprobs", "index": 0, "replica": "scripted", "weight_version": "0"}
    result |= {"token_ids": [504, 3575], "tokens": ["The", " capital"], "logprobs": [None, -0.5]}
    result |= {"mask": [0, 1], "top_logprobs": [None, [top]], "sum_logprob": -0.5}
    assert scripted.post(LOGPROBS, prompt="The capital", top_logprobs=1) == {
        "object": "list",
        "model": "org/smol",
        "data": [{**result, "is_greedy": True, "next": None}],
        "usage": {"prompt_tokens": 2, "total_tokens": 2},
    }


@pytest.mark.parametrize(
    ("prompt", "continuation", "before", "scored"),
    [
        ("The", " capital", ["The"], [" capital"]),
        ("The ", "capital", ["The"], [" capital"]),
        ("The\n", "capital", ["The"], ["\n", "capital"]),
        ("The cap", "ital city", ["The"], [" capital", " city"]),
        ("", "The capital", ["<|im_start|>"], ["The", " capital"]),
        ("Th", "e", ["<|im_start|>"], ["The"]),
        ("龘", " a", ["bytes:\\xe9", "bytes:\\xbe", "bytes:\\x98"], [" a"]),
        ("a ", "龘", ["a"], ["bytes:\\x20\\xe9", "bytes:\\xbe", "bytes:\\x98"]),
        ([504], "re", ["The"], ["re"]),
        ("The ", [3575], ["The", " "], [" capital"]),
    ],
)
def test_the_continuation_gets_the_tokens_that_it_touches(
    scripted, prompt, continuation, before, scored
):
    (result,) = scripted.score(prompt=prompt, continuations=[continuation])
    assert (result["tokens"], masked(result)) == (before + scored, scored)
    assert result["logprobs"] == [None] * len(before) + [-0.5] * len(scored)


def test_lists_of_prompts_continuations_and_starts_pair_up(scripted):
    results = scripted.score(prompt=["a b", "c d"], continuations=[" e", " f g"], start=[1, 3])
    assert [masked(result) for result in results] == [[" e"], [" g"]]
    assert [result["logprobs"] for result in results] == [
        [None, -0.5, -0.5],
        [None, None, None, -0.5],
    ]


def test_each_conversation_masks_every_assistant_turn_with_its_end(scripted):
    first = [*user("Yes"), {"role": "assistant", "content": "Yes"}]
    second = [*first, *user("No"), {"role": "assistant", "content": "No"}, *user("Bye")]
    expected = [["Yes", "<|im_end|>"], ["Yes", "<|im_end|>", "No", "<|im_end|>"]]
    assert [masked(result) for result in scripted.score(messages=[first, second])] == expected


def test_candidate_replies_are_scored_as_text_and_without_an_end_token(scripted):
    plain, typed = scripted.score(messages=user("Hi"), continuations=["Hello", "<|im_end|>"])
    assert plain["tokens"][-3:] == ["istant", "\n", "Hello"]
    assert masked(plain) == ["Hello"]
    assert "".join(masked(typed)) == "<|im_end|>"
    assert len(masked(typed)) > 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "prompt"),
        ({"prompt": "a", "messages": user("a")}, "prompt"),
        ({"prompt": "a", "continuations": ["b", ""]}, "continuations[1]"),
        ({"prompt": "a ", "continuations": [""]}, "continuations[0]"),
        ({"prompt": "a", "continuations": [[]]}, "continuations[0]"),
        ({"prompt": "a", "continuations": [[49152]]}, "continuations[0]"),
        ({"prompt": ["a", "b"], "continuations": ["c"] * 3}, "continuations"),
        ({"prompt": "a b", "start": 3}, "start"),
        ({"prompt": "a b", "start": [1, 1]}, "start"),
        ({"prompt": "a", "next": 49153}, "next"),
        ({"prompt": [[1], [1] * 257]}, "prompt[1]"),
        ({"messages": user("a"), "tools": [{"type": "function"}]}, "tools"),
    ],
)
def test_what_cannot_be_scored_is_refused(scripted, fields, param):
    assert scripted.refused(LOGPROBS, **fields)["param"] == param
