"""Keeps the web pages that a user visits from using a gateway that needs no key.

CORS only hides the reply from such a page: its browser still sends a form or plain text unasked.
"""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.types import Scope

from tokenport.config.schema import Config
from tokenport.errors import ApiError, shorten

# No public DNS server answers for these, so a stranger cannot point one at this machine.
_PRIVATE_DOMAINS = (".local", ".internal", ".home.arpa")


def check_origin(headers: Mapping[str, str], scope: Scope, config: Config) -> None:
    """Refuse a browser's request, unless its page is local, listed, or the gateway's own."""
    if (origin := headers.get("origin")) is None or config.api_keys:
        return
    if "*" in config.cors_origins or origin in config.cors_origins:
        return
    if not (_is_loopback(_host_of(origin)) or _is_own_page(origin, headers, scope)):
        # Files and sandboxed frames of any site all have the origin null.
        remedy = (
            "serve it from localhost, since cors_origins cannot list a file"
            if origin == "null"
            else "add its origin to cors_origins in the server's config"
        )
        raise ApiError(
            f"A page from '{shorten(origin)}' may not use this gateway, which has no api_keys. "
            f"If the page is yours, {remedy}.",
            code="origin_not_allowed",
            status=403,
        )


def check_trainer_origin(headers: Mapping[str, str], scope: Scope) -> None:
    """Refuse every page but the gateway's own, since the trainer's port is the admin's too."""
    if (origin := headers.get("origin")) is not None and not _is_own_page(origin, headers, scope):
        message = f"A page from '{shorten(origin)}' may not use the trainer's port."
        raise ApiError(message, code="origin_not_allowed", status=403)


def _is_own_page(origin: str, headers: Mapping[str, str], scope: Scope) -> bool:
    """Tell whether a page came from where its request goes, which may be a proxy."""
    is_plain_http = origin.startswith("http://")
    if headers.get("sec-fetch-site") == "same-origin" and not is_plain_http:
        return True
    if not (name := _host_of(origin)):
        return False
    if name == _host_of(f"//{headers.get('host', '')}"):
        # By DNS rebinding, a stranger's page looks the same. It has no certificate for this
        # machine, though, and it needs a public name.
        came_by_loopback = _is_loopback((scope.get("server") or [""])[0])
        return not (is_plain_http and came_by_loopback and _is_public_name(name))
    # A page of another origin can add this header only with the consent of a CORS preflight.
    return name == _host_of(f"//{headers.get('x-forwarded-host', '').partition(',')[0]}")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _is_public_name(host: str) -> bool:
    with suppress(ValueError):
        ip_address(host)
        return False
    return "." in host and not host.endswith(_PRIVATE_DOMAINS)
