"""Telling the encoding of a file that does not say.

General detectors answer with their best guess, which for a short Western text is often another code
page. A wrong guess spoils a model in silence, so these tests say yes only where the case is plain.
"""

import codecs
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

_ODD_SHARE = 0.05  # of the words that are not ASCII, for names from abroad
_LONGEST_WORD = 2**10
_INTO_WORDS = bytes(b if b > 127 or bytes([b]).isalpha() else 32 for b in range(256))
# French, German, Spanish, Portuguese, Italian, Catalan, Dutch, Scandinavian, Finnish, Icelandic
_ALPHABETS = [
    set(letters)
    for letters in (
        *("àâæçéèêëîïôœùûü", "äöüßé", "áéíñóúü", "áàâãçéêíóôõúü", "àèéìòù", "àçèéíïòóúü", "áéèëïóöü"),
        *("åäæéöø", "åäöšž", "áæðéíóöúýþ"),
    )
]
_LETTER = "[A-Za-zÀ-ÖØ-öø-ÿŠšŽžŒœŸƒ]"
_ANOTHER_SCRIPT = re.compile(r"[À-ÖØ-öø-ÿ]{5}|\ufffd")
_MISPLACED = re.compile(
    "|".join(
        [
            # A sign, or a capital, where another code page has a letter.
            f"{_LETTER}[‚„¿¡£¥§¶¢¤¬¼½¾]|[²³¹ª†‡‰¼½¾¥]{_LETTER}|{_LETTER}[”±÷©®µ]{_LETTER}|{_LETTER}{{2}}[³¹]",
            "[ˆ˜¨¯¸¦]|º[a-zß-ÿ]|[a-zß-ÿ][À-ÖØ-ÞŠŽŒŸ]",
            "â€",  # a quotation mark of UTF-8, cut short
            # Central European, Baltic and Turkish letters, where no Western language has their stand-ins.
            f"[ìù]{_LETTER}|õ(?!e)|(?<![hmç])ã(?![oe])|è[aiou]|æ[aiu]|iæ|ý.*ý|û(?![clmrt]|$)",
            f"(?<!{_LETTER})ð|(þ|[ij]ê)(?!{_LETTER})",
        ]
    )
)
_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# A word's last letter and the punctuation after it can be UTF-8 by chance, as in „groß“.
_BY_CHANCE = re.compile(rb"[^\xc2\xc3\xe2][\x85\x91-\x94\x96\x97\x99\xa0\xab\xae\xbb]+")


def is_windows_1252(blocks: Iterable[bytes]) -> bool:
    """Whether none of it is UTF-8, and its words are spelled as Western European ones are."""
    words = odd = by_chance = 0
    for block in _whole_words(blocks):
        for word, count in Counter(word for word in block.split() if not word.isascii()).items():
            sequences, text = _UTF8.findall(word), word.decode("cp1252", errors="replace")
            if _ANOTHER_SCRIPT.search(text) or not all(map(_BY_CHANCE.fullmatch, sequences)):
                return False
            words += count
            by_chance += count * bool(sequences)
            odd += count * (len(text) > _LONGEST_WORD or _is_odd(text))
    return odd <= _ODD_SHARE * words and 2 * by_chance <= words


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark, from the first bytes of a file that has zeros among them."""
    if 4 * head.count(0) < len(head) and _as_text(head.replace(b"\0", b""), "utf-8"):
        return None  # a stray zero, which read in pairs would give Chinese
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = _as_text(head, encoding)
        if len(text) > 1 and (text.isascii() or re.search("[ \t\n\r]", text)):
            return encoding
    return None


def _as_text(head: bytes, encoding: str) -> str:
    """The text, if it has no control character and hardly any that Unicode has not assigned."""
    with suppress(UnicodeDecodeError):
        text = codecs.getincrementaldecoder(encoding)().decode(head)
        kinds = Counter(unicodedata.category(each) for each in text if each not in "\t\n\r\f")
        if not kinds["Cc"] and 100 * (kinds["Cn"] + kinds["Co"]) <= len(text):
            return text
    return ""


def _whole_words(blocks: Iterable[bytes]) -> Iterable[bytes]:
    rest = b""
    for block in blocks:
        block, _, rest = (rest + block.translate(_INTO_WORDS)).rpartition(b" ")
        if len(rest) > _LONGEST_WORD:
            block, rest = block + b" " + rest, b""
        yield block
    yield rest


@lru_cache(2**14)
def _is_odd(word: str) -> bool:
    for part in re.findall(f"{_LETTER}+", word):
        accented = [letter for letter in part.lower() if not letter.isascii()]
        if len(accented) == len(part) > 2 or not any(
            alphabet.issuperset(accented) for alphabet in _ALPHABETS
        ):
            return True
    return bool(_MISPLACED.search(word))
