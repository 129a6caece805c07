"""Keeping one client's cached prompts and KV transfers from another's. Secrets become digests."""

import hashlib
import hmac

from ..cache.keys import CacheKey
from ..errors import RequestError


def with_salt(keys: tuple[CacheKey, ...], salt: object) -> tuple[CacheKey, ...]:
    """Only the first key changes: a block is found through the blocks before it."""
    if salt is None:
        return keys
    if not isinstance(salt, str) or not salt:
        raise RequestError("cache_salt must be a non-empty string. Give one, or leave it out.")
    return (_sealed(b"salt", salt, repr(keys[0])), *keys[1:])


def with_owner(keys: tuple[CacheKey, ...], owner: str) -> tuple[CacheKey, ...]:
    """No salt can stand for an owner."""
    return (_sealed(b"owner", owner, repr(keys[0])), *keys[1:]) if owner else keys


def with_lora(keys: tuple[CacheKey, ...], digest: str) -> tuple[CacheKey, ...]:
    """An adapter changes every key and value in the cache."""
    return (_sealed(b"lora", digest, repr(keys[0])), *keys[1:])


def owned_transfer_id(request_id: str, owner: str) -> str:
    """What peers call a transfer. Another owner who gives the same id names nothing."""
    return _sealed(b"", owner, request_id)[:16].hex()


def _sealed(label: bytes, secret: str, message: str) -> bytes:
    # HMAC pads a short key with zeros, so two secrets could otherwise be one.
    key = hashlib.sha256(secret.encode(errors="surrogatepass")).digest()
    return label + hmac.digest(key, message.encode(), "sha256")
