"""Seeded properties of the way from ids to text, against decoding everything at once."""

import random
from types import SimpleNamespace

import pytest

from tokenport.generation.inputs.prompts import Prompt
from tokenport.generation.output_processor import OutputProcessor
from tokenport.generation.plan import OutputOptions, Plan, PlanFields
from tokenport.params.sampling_fields import GenerationFields
from tokenport.text.stop_strings import StopStringFilter
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.protocol import Job, Logprob, Sampling, Step

pytestmark = pytest.mark.quick

CRAB = "🦀".encode()
PIECES = [b"<end>", b"<ctl>", b"a", b"b", b"ab", b" a", b"ba b", "é".encode(), b"\xff"]
PIECES += [CRAB[:1], CRAB[1:3], CRAB[3:], b"a" + CRAB[:2], CRAB[2:] + b"b"]
VOCABULARY = Vocabulary(PIECES, [0, 1], {"eos": 0})
WORDS = [[2], [3], [4], [5], [6], [7], [9, 10, 11], [12, 13], [1], [8], [9], [11]]
STOPS = ["ab a", "bb", "🦀a", "a🦀", "é", "aab", " "]


def read(ids, cuts, prompt=(2,), min_tokens=0, **fields):
    job = Job(list(prompt), len(ids), sampling=Sampling(min_tokens=min_tokens), eos_ids=(0,))
    plan = Plan(
        [Prompt(list(prompt), "prompt", "a", [0])],
        [job],
        PlanFields.of(GenerationFields(**fields)),
        OutputOptions(),
    )
    processor, deltas = OutputProcessor(plan, 0, SimpleNamespace(vocabulary=VOCABULARY)), []
    for start, end in zip([0, *cuts], [*cuts, len(ids)], strict=True):
        logprobs = tuple(Logprob(-at, 1, []) for at in range(start, end))
        finish = "length" if end == len(ids) else None
        deltas.append(processor.process(Step(tuple(ids[start:end]), logprobs, finish=finish)))
        if deltas[-1].finish_reason:
            break
    for later in deltas[1:]:
        deltas[0].extend(later)
    return deltas[0]


def text_of(ids):
    return b"".join(PIECES[token] for token in ids if token > 1).decode(errors="replace")


@pytest.mark.parametrize("seed", range(300))
def test_text_stop_offsets_and_ids_do_not_depend_on_how_ids_are_cut(seed):
    chance = random.Random(seed)
    ids = [token for word in chance.choices(WORDS, k=12) for token in word] + [0] * (seed % 2)
    fields = {
        "stop": chance.sample(STOPS, chance.randrange(3)),
        "include_stop_str_in_output": seed % 3 == 0,
    }
    whole = read(ids, [], **fields)
    for count in (2, 5, len(ids) - 1):
        assert read(ids, sorted(chance.sample(range(1, len(ids)), count)), **fields) == whole

    stopping = (
        n for n in range(len(ids) + 1) if any(s in text_of(ids[:n]) for s in fields["stop"])
    )
    count = next(stopping, len(ids))
    full = text_of(ids[:count])
    start, stop = min(
        ((full.find(s), s) for s in fields["stop"] if s in full), default=(len(full), "")
    )
    assert whole.text == full[:start] + stop * fields["include_stop_str_in_output"]
    assert whole.ids == ids[:count]
    assert [entry.value for entry in whole.logprobs] == [-at for at in range(count)]
    assert whole.stop_reason == (stop or None)
    assert whole.offsets == sorted(whole.offsets)
    for token, offset in zip(whole.ids, whole.offsets, strict=True):
        if 2 <= token <= 7:
            assert ("a" + full)[offset:].startswith(PIECES[token].decode())


def test_a_token_that_adds_no_whole_character_stands_where_the_next_one_will():
    assert read([2, 9, 10, 11, 3], []).offsets == [1, 2, 2, 2, 3]


def test_the_output_completes_a_character_that_the_prompt_began():
    assert read([11, 2], [], prompt=(2, 9, 10)).text == "🦀a"


def test_control_tokens_are_shown_on_request_but_the_end_token_is_not():
    assert read([2, 1, 3, 0], [], skip_special_tokens=False).text == "a<ctl>b"


def test_a_stop_string_within_min_tokens_does_not_stop():
    output = read([3, 2, 3, 2, 2], [], min_tokens=2, stop="b")
    assert (output.text, output.ids) == ("ba", [3, 2, 3])


def test_only_a_tail_that_could_become_a_stop_string_is_held_back():
    stop = StopStringFilter(["abc"])
    assert [stop.feed(text) for text in ("xa", "b", "ab", "x", "a")] == ["x", "", "ab", "abx", ""]
    assert stop.flush() == "a"


@pytest.mark.parametrize("seed", range(100))
def test_overlapping_stop_strings_match_and_hold_as_a_plain_search_does(seed):
    chance = random.Random(seed)
    stops = ["".join(chance.choices("ab", k=chance.randint(2, 9))) for _ in range(4)]
    stop, whole, sent = StopStringFilter(stops), "", ""
    for number in range(60):
        text, may_stop = "".join(chance.choices("aabbc", k=chance.randrange(5))), number > seed % 20
        seen, whole = len(whole), whole + text
        sent += stop.feed(text, may_stop)
        found = [(whole.find(each, max(0, seen - len(each) + 1)), each) for each in stops]
        if may_stop and (first := min((each for each in found if each[0] >= 0), default=None)):
            assert (sent, stop.matched) == (whole[: first[0]], first[1])
            return
        tails = (whole[at:] for at in range(len(whole) + 1))
        held = next(tail for tail in tails if any(each[:-1].startswith(tail) for each in stops))
        assert (sent + held, stop.matched) == (whole, None)


def test_long_stop_strings_are_not_read_again_for_each_token():
    reads = []

    class Watched(str):
        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    stop = StopStringFilter([Watched("a" * 500 + chr(256 + number)) for number in range(64)])
    assert stop.feed("a" * 500) == ""
    reads.clear()
    assert [stop.feed(text) for text in ("a", "aa", "b")] == ["a", "aa", "a" * 500 + "b"]
    assert not reads
