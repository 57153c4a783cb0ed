"""Journals of the PKS monitor, built from the description of their format."""

import hashlib
import struct


def violation(kind, text=b"", cpu=0):
    return 1, kind, 0, cpu, struct.pack("<QQQ", 0xFFFFFFFF81000010, 0x1000, 7) + text


def audited(text, cpu=0, flags=0):
    return 2, 1400, flags, cpu, text


def chained(*contents) -> list[bytes]:
    made, previous = [], bytes(32)
    for number, (*fields, payload) in enumerate(contents, 1):
        body = struct.pack("<QHHHHII", number, *fields, len(payload), 0) + payload
        body += bytes(-len(payload) % 8)
        previous = hashlib.sha256(previous + body).digest()
        made.append(body + previous)
    return made


def journal(made, dropped=0, head=None, version=1) -> bytes:
    head = head or (made[-1][-32:] if made else bytes(32))
    if version == 2 and dropped:
        count = struct.pack("<Q", dropped)
        head = hashlib.sha256(head + count).digest()[:24] + count
    body = b"".join(made)
    return b"BKHJRNL\0" + struct.pack("<IIQQ", version, 0, len(body), dropped) + head + body
