"""What a name says: whether it stands for a split, for nothing at all, or for a known class."""

import functools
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
_ANNOTATION = "annotation|mask|trimap|seg|segmentation(class|object)?|gt|groundtruth|label|depth"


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


@functools.lru_cache(maxsize=1024)
def split_of(name: str) -> str | None:
    """Returns the split that a word of `name` stands for, if there is exactly one."""
    found = {split for word in words(name) if (split := _split_of_word(word))}
    return found.pop() if len(found) == 1 else None


def split_among(*names: str) -> str | None:
    """Returns the first split that `names` give. In train/val.csv, the one not learned wins."""
    return min(filter(None, map(split_of, names)), key=TRAIN.__eq__, default=None)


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


@functools.lru_cache(maxsize=1024)
def is_annotation(name: str) -> bool:
    """Whether `name` is one that data sets give to masks, or to their folder."""
    return bool(re.fullmatch(f"(?:{_ANNOTATION})s?", "".join(subject(name))))


def is_for_lists(name: str) -> bool:
    """Whether `name` is one that data sets give to the folder of their label files."""
    return bool(re.fullmatch("annotations?|meta|imagesets|splits?|lists", name.lower()))


def means_unlabelled(name: str) -> bool:
    """Whether `name` is what labelling tools call the images that have no class yet."""
    return bool(re.fullmatch("unlabell?ed|unannotated", "".join(words(name))))


def whole_number(cell: str) -> str:
    """Returns the digits of a whole number that pandas or NumPy wrote as a float, or else ""."""
    if re.fullmatch(r"-?[0-9]+", cell):
        return cell  # Its leading zeros may be meant.
    is_float = re.fullmatch(r"-?\d+(\.\d+)?([eE][+-]\d\d?)?", cell)
    return str(int(float(cell))) if is_float and float(cell).is_integer() else ""


def loose(text: str) -> str:
    """Drops case and leading zeros, since a spreadsheet turns the id 007 into 7 or 7.0."""
    number = whole_number(text)
    return (number.lstrip("0") or "0") if number else class_name(text).casefold()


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


def few(examples: Iterable[object]) -> str:
    """Joins three examples for a notice that counts the rest."""
    return listed(examples, 3)


def _split_of_word(word: str) -> str | None:
    for split, pattern in _SPLIT_WORDS.items():
        if re.fullmatch(f"(?:{pattern})(?:{_FILLER}|list|label)?s?", word):
            return split
    return None
