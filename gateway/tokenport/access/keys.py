"""Authentication of requests by their bearer token or their x-api-key header."""

from collections.abc import Mapping
from hashlib import sha256
from hmac import compare_digest

from tokenport.config.schema import Config, KeyConfig
from tokenport.errors import ApiError


class Keyring:
    """Holds the API keys and the admin key, and compares them in constant time."""

    def __init__(self, config: Config) -> None:
        self._keys = [(_digest(entry.key), entry) for entry in config.api_keys]
        self._admin = _digest(config.admin_key) if config.admin_key else None

    def identify(self, headers: Mapping[str, str]) -> KeyConfig | None:
        """Return the config of the request's key, or None if the gateway needs no key.

        Raise a 401 if the key is missing or unknown.
        """
        if not self._keys:
            return None
        # Anthropic's clients send x-api-key, some of them beside a bearer token.
        given = _digests(_bearer(headers), headers.get("x-api-key", ""))
        matches = [key for each in given for own, key in self._keys if compare_digest(own, each)]
        if not matches:
            raise _invalid_key_error("This key is not one of the gateway's api_keys.")
        return matches[0]

    def is_admin(self, headers: Mapping[str, str]) -> bool:
        return bool(self._admin and compare_digest(self._admin, _digest(_bearer(headers).strip())))

    def check_admin(self, headers: Mapping[str, str]) -> None:
        """Raise a 401 unless the request has the admin key, or a 404 if none is configured."""
        if self._admin is None:
            message = (
                "The admin and control routes are off. Set admin_key in the config to turn them "
                "on, or for a trainer that sends no key, start the gateway with --trainer-port."
            )
            raise ApiError(message, code="route_not_found", status=404)
        if not compare_digest(self._admin, _digests(_bearer(headers))[0]):
            raise _invalid_key_error("This key is not the gateway's admin_key.")


def _bearer(headers: Mapping[str, str]) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def _digests(*keys: str) -> list[bytes]:
    """Return the digests of the keys that were sent, or raise a 401 if there is none."""
    if not (digests := [_digest(key.strip()) for key in keys if key.strip()]):
        raise _invalid_key_error("This route needs a key. Send it as 'Authorization: Bearer KEY'.")
    return digests


def _digest(key: str) -> bytes:
    """Hash a key to a fixed length, so that a comparison does not reveal its length."""
    return sha256(key.encode()).digest()


def _invalid_key_error(message: str) -> ApiError:
    return ApiError(message, code="invalid_api_key", status=401)
