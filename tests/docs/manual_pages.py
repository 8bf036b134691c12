"""Reads the manual's pages: their code blocks, links and anchors."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
_FENCED = re.compile(r"^ *(```|~~~)(.*?)\n(.*?)^ *\1$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str


def blocks_of(text):
    return [Block(language, code) for _, language, code in _FENCED.findall(text)]


def sections_of(text):
    """The text under each second-level heading. What comes before the first is under ""."""
    first, *rest = re.split(r"(?m)^## (.*)\n", text)
    return {"": first, **dict(zip(rest[::2], rest[1::2], strict=True))}


def anchors_of(text):
    """As GitHub makes them from the headings."""
    seen = collections.Counter()
    for heading in re.findall(r"(?m)^#+ (.*)", _FENCED.sub("", text)):
        words = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links_of(page):
    """The relative links that lead to no file, or to no heading in it."""
    prose = re.sub(r"`[^`]*`", "", _FENCED.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!\w+:)([^)]*)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target.read_text())):
            yield link
