"""A tokenizer that uses a model's `tokenizer.json`."""

import re
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import repeat
from typing import Any

import tokenizers

from tokenport.errors import ApiError
from tokenport.text.tokenizer.base import Encoding, Span, Text, Tokenizer
from tokenport.text.tokenizer.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class JsonTokenizer(Tokenizer):
    """Tokenizes with Hugging Face's tokenizers library."""

    def __init__(self, definition: str, settings: Mapping[str, Any]) -> None:
        """Take the contents of `tokenizer.json` and, as `settings`, `tokenizer_config.json`."""
        backend = self._backend = tokenizers.Tokenizer.from_str(definition)
        backend.no_truncation()
        backend.no_padding()
        named_ids = _add_configured_tokens(backend, settings)
        self._added = backend.get_added_tokens_decoder()
        control_ids = [token for token, added in self._added.items() if added.special]
        self.vocabulary = Vocabulary(_pieces(backend), control_ids, named_ids)
        probe = backend.encode("a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [0]
        self.prefix_ids, self.suffix_ids = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        # With the special tokens known, the post-processor would only trim spaces off the spans.
        backend.post_processor = None

    def encode(self, text: Text, spans: bool = False) -> Encoding:
        if text.controls is not None:
            return self._encode_around_controls(text.string, text.controls, spans)
        encoding = _encode(self._backend, text.string, spans)
        return Encoding(encoding.ids, encoding.offsets if spans else [])

    @cached_property
    def _plain_backend(self) -> tuple[Any, str, int]:
        """A tokenizer that reads control tokens as plain text, with a sentinel token and its id.

        The sentinel takes the place of each real control token while a text is encoded.
        """
        # Share the vocabulary, because copying it would hold the GIL for a second.
        own, backend = self._backend, tokenizers.Tokenizer(self._backend.model)
        backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
        backend.add_tokens([self._added[token] for token in sorted(self._added)])
        assert backend.get_added_tokens_decoder().keys() == self._added.keys()
        sentinel = f"\0{secrets.token_hex(12)}\0"
        backend.add_tokens([tokenizers.AddedToken(sentinel, normalized=False)])
        backend.encode_special_tokens = True
        return backend, sentinel, backend.token_to_id(sentinel)

    def _encode_around_controls(
        self, string: str, controls: tuple[tuple[int, int, int], ...], spans: bool
    ) -> Encoding:
        # Encode in one pass, because a segment encoded alone could gain a leading space.
        backend, sentinel, sentinel_id = self._plain_backend
        segments = self._segments(string, controls)
        joined = sentinel.join(string[start:end] for start, end in segments)
        encoding = _encode(backend, joined, spans)
        result, seen, shift = Encoding([], []), 0, 0
        unknown = self.vocabulary.named_ids.get("unk")
        offsets = encoding.offsets if spans else repeat((0, 0))
        for token, (start, end) in zip(encoding.ids, offsets, strict=False):
            if token == sentinel_id:
                result.ids.append(controls[seen][2])
                span = segments[seen][1], segments[seen + 1][0]
                seen += 1
                shift = segments[seen][0] - end
            elif token in self.vocabulary.control_ids and token != unknown:
                name = self.vocabulary.token_string(token)
                raise ApiError(f"This tokenizer cannot encode '{name}' as plain text.", "messages")
            else:
                result.ids.append(token)
                span = start + shift, end + shift
            if spans:
                result.spans.append(span)
        return result

    def _segments(self, string: str, controls: tuple[tuple[int, int, int], ...]) -> list[Span]:
        """Return the spans between control tokens, without the whitespace that they swallow."""
        segments, start = [], 0
        for control_start, control_end, token in controls:
            segment = string[start:control_start]
            if self._added[token].lstrip:
                segment = segment.rstrip()
            segments.append((start, start + len(segment)))
            start = control_end
            while self._added[token].rstrip and string[start : start + 1].isspace():
                start += 1
        return [*segments, (start, len(string))]


def _encode(backend: Any, string: str, spans: bool) -> Any:
    """Encode the string as a batch of one, because `encode` would hold the GIL."""
    encode = backend.encode_batch if spans else backend.encode_batch_fast
    return encode([string], add_special_tokens=False)[0]


def _add_configured_tokens(backend: Any, settings: Mapping[str, Any]) -> dict[str, int]:
    """Add the tokens that only the settings declare, and return the ids of the named ones."""
    declared = settings.get("added_tokens_decoder") or {}
    tokens = []
    for _, entry in sorted(declared.items(), key=lambda item: int(item[0])):
        flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
        tokens.append(tokenizers.AddedToken(entry["content"], **flags))
    # Each call goes over all added tokens again, and Whisper has 1,600 of them.
    backend.add_tokens(tokens)
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = {
        key.removesuffix("_token"): content
        for key, value in {**settings, **(extra if isinstance(extra, dict) else {})}.items()
        if key.endswith("_token") and (content := _content(value))
    }
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = [_content(value) for value in extra] if isinstance(extra, list) else []
    backend.add_special_tokens([name for name in [*named.values(), *listed] if name not in added])
    return {name: backend.token_to_id(content) for name, content in named.items()}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _pieces(backend: Any) -> list[bytes]:
    """Return the bytes of every token, indexed by id."""
    names = backend.get_vocab(with_added_tokens=True)
    added = backend.get_added_tokens_decoder()
    decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
    byte_level = '"ByteLevel"' in decoder
    to_bytes = _byte_level_decoder() if byte_level else _text_decoder(backend, decoder)
    pieces = [b""] * (max(names.values()) + 1)
    for name, token in names.items():
        literal = token in added and (byte_level or added[token].special)
        pieces[token] = name.encode() if literal else to_bytes(name)
    return pieces


def _byte_level_decoder() -> Callable[[str], bytes]:
    """Return a function from a byte-level BPE token's name to its bytes.

    In GPT-2's alphabet, printable bytes stand for themselves and the rest count up from 256.
    """
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    table = dict(enumerate((byte for byte in range(256) if byte not in printable), start=256))

    def to_bytes(name: str) -> bytes:
        try:
            return name.translate(table).encode("latin-1")
        except UnicodeEncodeError:
            return name.encode()

    return to_bytes


def _text_decoder(backend: Any, decoder: str) -> Callable[[str], bytes]:
    """Return a function from a token's name to its bytes, using the tokenizer's own decoder."""
    decode = backend.decoder.decode if decoder else " ".join

    def to_bytes(name: str) -> bytes:
        if '"ByteFallback"' in decoder and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        # Decode it after another token, or the decoder would strip a leading space.
        return str(decode(["a", name]))[1:].encode()

    return to_bytes
