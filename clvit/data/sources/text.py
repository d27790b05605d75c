"""Turns the bytes of a table, or of an archive's names, into text."""

import codecs

import charset_normalizer
from charset_normalizer.utils import iana_name

ADVICE = (
    "Name its code page with --encoding: cp1252 (Western European), cp1251 (Cyrillic), "
    "gbk (Chinese), cp932 (Japanese), or for a zip from Windows cp850 or cp866."
)


def decode(content: bytes, encoding: str) -> str | None:
    """Decodes UTF-8, UTF-16 or the given `encoding`. Returns None if it is none of these."""
    # No code page is guessed, because a guess from a few short names is often wrong.
    allowed = ["utf_8", "utf_16", iana_name(codecs.lookup(encoding or "utf-8").name, False)]
    fitting = charset_normalizer.from_bytes(content, cp_isolation=allowed, threshold=9)
    match = min(fitting, key=lambda match: allowed.index(match.encoding), default=None)
    return None if match is None else str(match)
