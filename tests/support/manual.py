"""The examples in docs/, so that tests run what readers copy."""

import re

from support.cache import CHECKOUT


def block(page: str, heading: str, index: int = 0) -> str:
    """A fenced block, counted from a heading."""
    text = (CHECKOUT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.findall(r"^```\w*\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)[index]
