"""Undoing WikiText's tokenization, as GPT-2's and Megatron-LM's published figures do."""

import re

_STEPS = (
    (r"s '", "s'"),
    (r" @([-,.])@ ", r"\1"),
    *((re.escape(f" {mark} "), f"{mark} ") for mark in ":;.!?,"),
    (r"\(\s*([^)]*?)\s*\)", r"(\1)"),
    (r"\[\s*([^\]]*?)\s*\]", r"[\1]"),
    (r"\{\s*([^}]*?)\s*\}", r"{\1}"),
    (r'"\s*([^"]*?)\s*"', r'"\1"'),
    (r"'\s*([^']*?)\s*'", r"'\1'"),
    *((" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)


def detokenized(text: str) -> str:
    for pattern, replacement in _STEPS:
        text = re.sub(pattern, replacement, text)
    return text


def original_length(text: str) -> int:
    """In the data set's own tokens, of which a line end is one."""
    return len(text.strip().split(" "))
