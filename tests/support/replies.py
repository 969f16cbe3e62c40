"""A reply's text through the parser and through the grammar, with no engine."""

import json
import re
from functools import cache

from llguidance import LLMatcher

from tests.support.references.chat_templates import sources
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.text.chat.renderer import ChatRenderer
from tokenport.text.grammar.chat_reply import chat_reply
from tokenport.text.grammar.lark import LarkWriter
from tokenport.text.grammar.schema_rewriter import SchemaRewriter
from tokenport.text.parsers.detect import reasoning_format, tool_format
from tokenport.text.parsers.reply_parser import ReplyParser
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters._common.grammar_matcher import (
    GrammarMatcher,
    GrammarVocabulary,
    VocabularyPieces,
)
from tokenport_adapters.protocol import Job

END = 256
# One format for each way to write a value other than JSON.
NOT_JSON = ["qwen3_coder", "glm45", "deepseek_v32", "minimax_m3", "seed_oss", "gemma4", "pythonic"]
# The markers that are single tokens in the real models.
CONTROL_TOKEN = re.compile(
    r"<[|｜][^<> ]*[|｜]>|<\|\w+>|<\w+\|>|\[[A-Z_/]{4,}\]|\]<\]minimax\[>\[|｜DSML｜"
)


class ByteVocabulary(Vocabulary):
    """A token for each byte, an end token, and these control tokens."""

    def __init__(self, controls=()):
        names = ["</s>", "<s>", *controls]
        pieces = [*(bytes([each]) for each in range(256)), *(each.encode() for each in names)]
        super().__init__(pieces, range(END, len(pieces)), {"eos": END, "bos": END + 1})
        self.for_grammars = GrammarVocabulary(VocabularyPieces(pieces, list(self.control_ids)))
        self._split = re.compile(f"({'|'.join(map(re.escape, names))})").split

    def encode(self, text):
        named = self.control_named
        return [
            x
            for part in self._split(text)
            for x in ([named[part]] if part in named else part.encode())
        ]


BYTES = ByteVocabulary()


def named(name, formats=TOOL_FORMATS):
    return next(form for form in formats if name in form.names)


def call_of(name, arguments):
    return {
        "id": "call00001",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


@cache
def with_control_tokens(spellings):
    return ByteVocabulary(sorted(set(CONTROL_TOKEN.findall(" ".join(spellings)))))


@cache
def detected(name):
    """A real template's renderer, tool format and reasoning format."""
    chat = ChatRenderer({"default": sources()[name]}, BYTES, False)
    tools, reasoning = tool_format(None, chat), reasoning_format(None, chat)
    chat.use_tool_format(tools)
    return chat, tools, reasoning


class Parsed:
    """What the parser makes of a reply that comes in these pieces."""

    def __init__(self, reply, pieces, cut=False):
        parser = ReplyParser(reply)
        self.parts = [parser.feed(piece, 0) for piece in pieces]
        self.parts.append(parser.feed("", 0, True, cut))
        self.reasoning, self.content = ("".join(each[at] for each in self.parts) for at in (0, 1))
        self.ends_in_calls, self.written = parser.ends_in_calls, []
        for delta in (delta for each in self.parts for delta in each[2]):
            assert bool(delta.name) == (delta.index == len(self.written))
            self.written += [[delta.name, ""]] * bool(delta.name)
            self.written[delta.index][1] += delta.arguments

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.written]

    @property
    def whole(self):
        return self.reasoning, self.content, self.calls


def enforced_functions(reply):
    is_json = not reply.tools or reply.tools.syntax == "json"
    return {name: SchemaRewriter(each, is_json).result for name, each in reply.functions.items()}


class Constraint:
    """The grammar of a reply with calls of its functions, as llguidance reads it."""

    def __init__(self, reply, vocabulary=BYTES, answer=None, or_text=False, inputs=None):
        writer, self.vocabulary = LarkWriter(vocabulary), vocabulary
        answer = answer and writer.schema(SchemaRewriter(answer).result)
        start = chat_reply(writer, reply, enforced_functions(reply), answer, or_text, inputs or {})
        self.grammar = writer.finish(start, "tools")
        problem = LLMatcher.validate_grammar(self.grammar.lark)
        assert not problem, problem

    def _matcher(self):
        job = Job([], 0, grammar=self.grammar, eos_ids=(END,))
        return GrammarMatcher(self.vocabulary.for_grammars, job)

    def allows(self, text):
        return self._matcher().accepts([*self.vocabulary.encode(text), END])

    def sample(self, chance, words, limit=600):
        """A random text that it allows, rich in the words, or None if it does not end in time."""
        matcher, ids, wanted = self._matcher(), [], []
        while len(ids) < limit:
            allowed = (~matcher.forbidden(ids, len(self.vocabulary))).nonzero()[0].tolist()
            if not (wanted and wanted[0] in allowed):
                spelled = [[END], *map(self.vocabulary.encode, words)]
                fitting = [each for each in spelled if each[0] in allowed]
                wanted = chance.choice(fitting or [[each] for each in allowed])
            ids.append(wanted.pop(0))
            if ids[-1] == END:
                return b"".join(map(self.vocabulary.piece, ids[:-1])).decode()
        return None
