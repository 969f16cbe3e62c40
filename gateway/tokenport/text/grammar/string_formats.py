"""Regexes for the values of a schema's `format`.

Each allows only what the standard, pydantic and zod all take, since a reply must pass its caller's
validation. They keep to the syntax that every engine's library reads.
"""

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_COUNT = "[0-9]{1,6}"
_HOURS = f"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"

_HEX = "[0-9a-fA-F]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = _HEX + "{1,4}"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,%d}})?"
_SHORTENED = (f"{_GROUPS % n}::{_GROUPS % (5 - n)}" for n in range(6))
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{'|'.join(_SHORTENED)})"
_IPV4_INTERFACE = f"{_IPV4}/([12]?[0-9]|3[0-2])"
_IPV6_INTERFACE = f"{_IPV6}/(1[01][0-9]|12[0-8]|[1-9]?[0-9])"

# No two hyphens in a row, which would have to be valid Punycode.
_LABEL = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_HOST = rf"({_LABEL}\.)*[A-Za-z](-?[A-Za-z0-9])*"
_SHORT_LABEL = "([A-Za-z0-9]{1,63}|[A-Za-z0-9](-?[A-Za-z0-9]){0,31})"
_EMAIL = rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@({_SHORT_LABEL}\.){{1,6}}[A-Za-z]{{2,24}}"
_URL_TEXT = f"([A-Za-z0-9_.~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})"
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"
_USER = "([A-Za-z0-9_.~-]+(:[A-Za-z0-9_.~-]+)?@)?"
_PLACE = rf"{_USER}({_HOST}|{_IPV4}|\[{_IPV6}\]){_PORT}([/?]{_URL_TEXT}*)?(#{_URL_TEXT}*)?"
_WITHOUT_HOST = f"(mailto:|urn:|tel:|data:|doi:|file:///)[A-Za-z0-9+]{_URL_TEXT}*"
# The scheme file takes neither a user nor a port.
_SCHEME = "(([a-eg-z]|f[a-hj-z0-9])[a-z0-9+]*)"

WEB_URL = f"https?://{_PLACE}"


def _uuid(version: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _ipv4_network() -> str:
    """Return a regex for networks, whose bits after the prefix are all zero."""
    choices = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        whole, bits = divmod(length - 1, 8)
        last = _BYTE if bits == 7 else f"({'|'.join(map(str, range(0, 256, 2 ** (7 - bits))))})"
        choices.append(r"\.".join([*[_BYTE] * whole, last, *"0" * (3 - whole)]) + f"/{length}")
    return "|".join(choices)


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "hostname": _HOST,
    "email": _EMAIL,
    "uri": f"{_SCHEME}://{_PLACE}|{_WITHOUT_HOST}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    # The rest are pydantic's own names.
    **{f"uuid{version}": _uuid(str(version)) for version in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _ipv4_network(),
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
}
