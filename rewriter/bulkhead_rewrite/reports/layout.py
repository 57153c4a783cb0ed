"""Small pieces of plain-text layout."""

import os
import shlex
from collections.abc import Iterable, Sequence

Cell = str | int


def printable(text: str) -> str:
    """Escape what a terminal would act on: names come from files that anyone may have made."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraphs(blocks: Iterable[Sequence[str]]) -> str:
    """Join blocks of lines, leaving out the empty ones. Every text report ends up here."""
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block) + "\n"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[Cell]]) -> list[str]:
    """Indented columns. One whose last cell is a number is aligned to the right."""
    if not rows:
        return []
    texts = [[f"{c:,}" if isinstance(c, int) else printable(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    aligners = [str.rjust if isinstance(cell, int) else str.ljust for cell in rows[-1]]
    return [
        "".join(
            "  " + align(text, width)
            for text, width, align in zip(row, widths, aligners, strict=True)
        ).rstrip()
        for row in texts
    ]


def shell_word(path: str) -> str:
    """`path` as it must be typed to reach a command as a file."""
    path = f"./{path}" if path.startswith("-") else path
    if path.isprintable():
        return shlex.quote(path)
    # Escapes mean nothing between plain quotes.
    escaped = (
        chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(path)
    )
    return f"$'{''.join(escaped)}'"
