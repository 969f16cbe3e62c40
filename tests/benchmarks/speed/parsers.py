"""What the reply parser takes for each token of a streamed argument, short and long."""

from functools import partial
from itertools import cycle, islice, pairwise
from time import process_time

from tests.benchmarks.report import in_turns
from tests.support.replies import call_of, named
from tokenport.formats.call_writer import write_calls
from tokenport.formats.reasoning_formats import REASONING_FORMATS
from tokenport.text.parsers.reply_parser import ReplyFormat, ReplyParser

# One format of each syntax, and the one whose markers are the most costly to look for.
FORMATS = ("hermes", "qwen3_coder", "gemma4", "pythonic", "openai")
SHORT, LONG, TOKEN_SIZE = 10_000, 100_000, 4
CODE = '    if a < b["c"]:\n        return f"</p>{d}\\n"\n'
FUNCTIONS = {"write": {"properties": {"code": {"type": "string"}}}}


def microseconds_a_token(name, count):
    form, code = named(name), "".join(islice(cycle(CODE), count * TOKEN_SIZE))
    text = write_calls(form, [call_of("write", {"code": code})])
    cuts = [at * len(text) // count for at in range(count + 1)]
    tokens = [text[start:end] for start, end in pairwise(cuts)]
    reasoning = named("openai_gptoss" if name == "openai" else "qwen3", REASONING_FORMATS)
    parser = ReplyParser(ReplyFormat(reasoning, "undecided", form, FUNCTIONS, streams_calls=True))
    began = process_time()
    for at, token in enumerate(tokens):
        parser.feed(token, at)
    parser.feed("", len(tokens), last=True)
    assert parser.ends_in_calls
    return (process_time() - began) / len(tokens) * 1e6


def run(report):
    report.heading("Parsing a streamed argument")
    for name in FORMATS:
        runs = {count: partial(microseconds_a_token, name, count) for count in (SHORT, LONG)}
        costs = in_turns(runs, 5)
        report.figure(f"{name}, {SHORT:,} tokens", costs[SHORT], "µs/token")
        report.at_most(f"{name}, a token of {LONG:,} against that", costs[LONG] / costs[SHORT], 1.2)
