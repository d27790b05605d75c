"""What a name says: whether it stands for a split, for nothing at all, or for a known class."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

TRAIN, TEST, VALIDATION, UNLABELLED = "train", "test", "validation", "unlabelled"

_SPLIT_WORDS = {
    TRAIN: "train|training|trainval",
    TEST: "test|testing",
    VALIDATION: "val|valid|validation|validate|dev|eval|evaluation|holdout",
    UNLABELLED: "pred|predict|prediction|unlabeled|unlabelled|inference",
}
# Words for a collection of images, which say nothing of what the images show.
_FILLER = (
    "data|dataset|set|split|image|img|jpeg|jpg|png|jpegimage|photos|pictures|pics|file|folder|"
    "batch|archive|download|upload|export|input|raw|all|new|more|final|v|x"
)


def class_name(text: str) -> str:
    """Returns the one spelling of a name that macOS and Linux would store differently."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def words(name: str) -> list[str]:
    """Cuts a name into its words, in lower case and without digits.

    >>> words("seg_TrainImages2")
    ['seg', 'train', 'images']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def split_of(name: str) -> str | None:
    """Returns the split that a word of `name` stands for, if there is exactly one."""
    found = {split for word in words(name) if (split := _split_of_word(word))}
    return found.pop() if len(found) == 1 else None


def subject(name: str) -> list[str]:
    """Returns the words that could name a class: those that are neither a split nor filler."""
    return [
        word
        for word in words(name)
        if not _split_of_word(word) and not re.fullmatch(f"(?:{_FILLER})s?", word)
    ]


def is_generic(name: str) -> bool:
    """Whether `name` could stand over any images, as "images", "batch2" and "train_set" could."""
    return any(len(word) > 1 for word in words(name)) and not subject(name)


def likeness(name: str) -> str:
    """Returns what is left of a class's name without case, spacing and a plural's ending."""
    text = unicodedata.normalize("NFKC", name).casefold()
    text = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    text = re.sub(r"(?<=[^\W\d])[\s_-]+|[\s_.]+$|^\s+", "", text)  # "1-2" is not "12".
    return re.sub(r"(?<=\w{3})s$", "", text)


def twins(new: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """Returns, for each `new` name that is nearly a `known` or an earlier one, that other name."""
    first = {likeness(name): name for name in reversed(known)}
    taken = {*known}
    others = {name: first.setdefault(likeness(name), name) for name in new if name not in taken}
    return {name: other for name, other in others.items() if other != name}


def listed(names: Iterable[object], most: int = 5) -> str:
    """Joins the first few names for a message."""
    texts = [*map(str, names)]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if texts[most:] else "")


def _split_of_word(word: str) -> str | None:
    for split, pattern in _SPLIT_WORDS.items():
        if re.fullmatch(f"(?:{pattern})(?:{_FILLER})?s?", word):
            return split
    return None
