"""A salt names the empty prefix in the prefix cache. Two sequences share pages only if their salts are equal."""

import hashlib

NO_SALT = b""
SALT_BYTES = 32


def salted(salt: bytes, part: bytes) -> bytes:
    """Adds to a salt something beside the tokens that sequences must have in common to share pages.

    That is a request's `cache_salt`, and anything that changes the keys and values, such as an adapter.
    """
    return hashlib.blake2b(part, key=salt, digest_size=SALT_BYTES).digest()
