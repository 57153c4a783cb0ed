"""Hashing a file on another core while its code is being read."""

import hashlib
from collections.abc import Callable
from threading import Thread

_WORTH_A_THREAD = 4 << 20


def sha256_later(data: bytes) -> Callable[[], str]:
    """Start on the hash, and return a function that waits for it."""
    digest = hashlib.sha256()
    if len(data) < _WORTH_A_THREAD:
        digest.update(data)
        return digest.hexdigest
    thread = Thread(target=digest.update, args=(data,))
    thread.start()

    def finish() -> str:
        thread.join()
        return digest.hexdigest()

    return finish
