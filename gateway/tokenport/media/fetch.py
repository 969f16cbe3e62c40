"""Fetching of media from `data:` URLs and from the hosts that the config allows."""

import asyncio
import binascii
from base64 import b64decode
from collections.abc import Iterator

import aiohttp
from yarl import URL

from tokenport.config.schema import Config
from tokenport.errors import over_limit, shorten
from tokenport.media.kinds import KINDS, bad_media
from tokenport_adapters.protocol import MediaKind

_MAX_REDIRECTS = 3
_SLICE_CHARS = 2**16


class _Unfetchable(Exception):
    """The reason why a URL gives no file."""


async def fetch(url: str, param: str, config: Config, kind: MediaKind = "image") -> bytes:
    """Return the bytes of a URL, within the size and time limits for its kind of media.

    `param` is the request field that an error names.
    """
    rules = KINDS[kind]
    limit, seconds = (getattr(config.limits, name) for name in (rules.max_bytes, rules.timeout))
    try:
        if url[:5].lower() == "data:":
            data = await asyncio.to_thread(_decode, url)
        else:
            address = _allowed(url, config.image_hosts)
            async with asyncio.timeout(seconds):
                data = await _download(address, limit)
    except _Unfetchable as error:
        raise bad_media(kind, param, str(error)) from None
    except TimeoutError:
        why = f"took more than {seconds:g} seconds (limits.{rules.timeout} in the server's config)"
        raise bad_media(kind, param, why) from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise bad_media(kind, param, f"could not be fetched ({type(error).__name__})") from None
    if len(data) > limit:
        raise over_limit(f"{param} has {len(data)} bytes or more", rules.max_bytes, limit, param)
    return data


def _decode(url: str) -> bytes:
    if (comma := url.find(",")) < 0 or not url.endswith(";base64", 0, comma):
        raise _Unfetchable("should have the form data:TYPE;base64,...")
    try:
        return b"".join(_decode_in_slices(url, comma + 1))
    except (binascii.Error, ValueError) as error:
        raise _Unfetchable(f"is not valid base64: {error}") from None


def _decode_in_slices(text: str, start: int) -> Iterator[bytes]:
    """Decode base64 that may hold whitespace, without keeping the interpreter's lock for long."""
    left = ""
    for at in range(start, len(text), _SLICE_CHARS):
        left += "".join(text[at : at + _SLICE_CHARS].split())
        # The last group or two wait, since only they may hold padding.
        whole = max(0, len(left) // 4 * 4 - 4)
        if left.find("=", 0, whole) >= 0:
            raise ValueError("it has padding before its end")
        yield b64decode(left[:whole], validate=True)
        left = left[whole:]
    yield b64decode(left, validate=True)


def _allowed(url: str, hosts: list[str]) -> URL:
    """Parse the URL, and refuse it unless its host is in `hosts`.

    The caller fetches the very object that was checked, so that two parsers cannot disagree.
    """
    try:
        address = URL(url)
        host = address.host_port_subcomponent
    except ValueError:
        raise _Unfetchable("is not a valid URL") from None
    if address.scheme not in ("http", "https") or not host or address.user or address.password:
        raise _Unfetchable("should be a data: URL, or an http(s) one without a password")
    if host not in hosts and f"{host}:{address.port}" not in hosts:
        raise _Unfetchable(
            f"is on '{shorten(host)}', which is not among image_hosts in the server's config. "
            "Send the file as a data: URL",
        )
    return address


async def _download(address: URL, limit: int) -> bytes:
    """Download the body, following same-origin redirects. Stop once it exceeds `limit` bytes."""
    headers = {"accept-encoding": "identity"}
    async with aiohttp.ClientSession(headers=headers, auto_decompress=False) as session:
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(address, allow_redirects=False) as response:
                if response.status == 200:
                    data = bytearray()
                    while len(data) <= limit and (chunk := await response.content.readany()):
                        data += chunk
                    return bytes(data)
                if "location" not in response.headers:
                    raise _Unfetchable(f"was answered with status {response.status}")
                moved = address.join(URL(response.headers["location"]))
                if moved.origin() != address.origin():
                    raise _Unfetchable("redirects to another host, which is not followed")
                address = moved
    raise _Unfetchable(f"redirects more than {_MAX_REDIRECTS} times")
