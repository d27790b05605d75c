"""Works out what a folder's subfolders are: classes, splits, domains, or a wrapper around those.

Structure decides, with names as further evidence. Where they leave a doubt, it stops and gives the
`--layout` of each reading.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from clvit.data.labelled import Source, Split
from clvit.data.sources import archives, names, rows, scans, splits
from clvit.data.sources.hints import Hints
from clvit.errors import UserError

EXPECTED = (
    "Expected FOLDER/<class>/<image>, FOLDER/train/<class>/<image> beside "
    "FOLDER/test/<class>/<image>, or a table of labels."
)


# It returns the labels that a table gives to the images in a test folder.
Labeller = Callable[[Path], Split | None]


def read(root: Path, hints: Hints, known: Collection[str], labeller: Labeller) -> Source:
    """Reads a folder or an opened archive. A model's `known` classes are evidence too."""
    likenesses, folder, passed = set(map(names.likeness, known)), root, []
    for _ in range(archives.MAX_DEPTH):
        if source := _by_splits(folder, hints, likenesses, labeller):
            break
        if not (inner := _wrapper(folder, hints, likenesses)):
            source = _by_folders(folder, hints, likenesses, labeller)
            break
        beside = (
            path for one in scans.subfolders(folder) if one != inner for path in scans.walk(one)
        )
        passed += [*_strays(folder), *filter(scans.is_named_as_image, beside)]
        folder = inner
    else:
        raise scans.too_deep(root)
    warnings = (*source.warnings, *_skipped(passed))
    return dataclasses.replace(source, name=str(root), warnings=warnings)


def _by_splits(root: Path, hints: Hints, known: set[str], labeller: Labeller) -> Source | None:
    """Reads folders of classes that are named as splits, or that the user has said to be."""
    if hints.layout in ("classes", "splits-in-classes"):
        return None
    found = splits.by_name(root)
    if not found and hints.layout == "splits":
        found = splits.by_size(root)
    if not found or not all(map(scans.branches, found.train)):
        return None
    learned = [*map(scans.unwrapped, found.train)]
    groups = [folder for own in learned for folder in scans.subfolders(own)]
    if hints.layout == "domains" and not all(map(scans.branches, groups)):
        return None  # There is no level for domains below, so these are the domains.
    has_domains = hints.layout == "domains" or (
        hints.layout == "auto" and _hold_known_classes(groups, known)
    )

    def split(folders: list[Path]) -> Split:
        below = [scans.unwrapped(one) for own in folders for one in scans.subfolders(own)]
        return _class_folders(below if has_domains else folders, " and ".join(map(str, folders)))

    train, test, notes = split(learned), None, []
    for folder in found.tests:
        labelled = split([scans.unwrapped(folder)]) if scans.branches(folder) else None
        if (
            not labelled
            or not labelled.classes
            or splits.is_placeholder(labelled.classes, train.classes)
        ):
            labelled = labeller(folder)
        if labelled and not test:
            test = labelled
        else:
            notes.append(f"{folder} {'is not used' if labelled else 'has no labels'}")
    notes += [f"{folder} has no labels" for folder in found.unlabelled]
    pattern = "<domain>/<class>/<image>" if has_domains else "<class>/<image>"
    reading = [f"{train.name} as {pattern}", *([f"{test.name} is for scoring"] if test else [])]
    warnings = [f"Left out {folder}, which is not a split in use." for folder in found.others]
    if hints.layout == "auto" and not has_domains:
        _refuse_doubts(learned[0], groups, known, "splits")
    layout = "domains" if has_domains else "splits"
    return Source(str(root), "; ".join([*reading, *notes]), train, test, tuple(warnings), layout)


def _wrapper(root: Path, hints: Hints, known: set[str]) -> Path | None:
    """Returns the subfolder that holds everything, if it is no class."""
    folders = scans.subfolders(root)
    if len(folders) > 1:  # Data sets come with folders of annotations beside that of the images.
        rest = [folder for folder in folders if not names.is_annotation(folder.name)]
        folders = [*filter(scans.holds_images, rest)]
        is_alone = len(rest) == 1 and len(scans.branches(rest[0])) > 1
        if len(folders) != 1 or (names.subject(folders[0].name) and not is_alone):
            return None
    if not folders:
        return None
    folder, inner = folders[0], scans.branches(folders[0])
    is_generic = names.is_generic(folder.name)
    if not is_generic and names.likeness(folder.name) in known:
        return None
    is_bare = bool(inner) and not _strays(folder)
    is_packaging = (is_generic and bool(inner)) or (archives.is_root(root) and is_bare)
    if hints.layout in ("classes", "splits-in-classes"):
        is_wrapper = is_packaging or bool(_repeated(inner))
    elif hints.layout == "domains":
        is_wrapper = bool(inner) and all(map(scans.branches, inner))
    else:
        is_wrapper = (
            is_packaging
            or hints.layout != "auto"
            or _are_known(inner, known)
            or _hold_known_classes(inner, known)
            or bool(splits.by_name(scans.unwrapped(folder)))
            # A first model of one class would be of no use.
            or (not known and is_bare and (len(inner) > 1 or bool(scans.branches(inner[0]))))
        )
    return folder if is_wrapper else None


def _by_folders(root: Path, hints: Hints, known: set[str], labeller: Labeller) -> Source:
    """Reads a folder whose subfolders are classes or domains."""
    folders, name = scans.subfolders(root), str(root)
    if hints.layout == "splits":
        raise UserError(f"{root} holds no splits. Expected FOLDER/<split>/<class>/<image>.")
    if hints.layout == "splits-in-classes":
        return _splits_in_classes(root, folders)
    if hints.layout == "domains" and not folders:
        raise UserError(
            f"{root} holds no domain folders. Expected FOLDER/<domain>/<class>/<image>."
        )
    if hints.layout == "domains" or (
        hints.layout == "auto" and _hold_known_classes(folders, known)
    ):
        return dataclasses.replace(_domains(root, folders, labeller), layout="domains")
    if hints.layout == "auto" and (found := splits.by_name(root)):
        raise UserError(
            f"{found.train[0]} holds no class folders, and no table gives its labels. {EXPECTED}\n"
            f"If {names.listed(folder.name for folder in folders)} are the classes, "
            "say so with --layout=classes."
        )
    train = _class_folders([root], name)
    if hints.layout == "auto":
        _refuse_doubts(root, folders, known, "classes")
    return Source(name, f"{root} as <class>/<image>", train)


def _domains(root: Path, domains: Sequence[Path], labeller: Labeller) -> Source:
    """Pools the domains' classes, and their splits if each has its own."""
    own = [_by_splits(scans.unwrapped(domain), Hints(), set(), labeller) for domain in domains]
    pooled = f"with {names.listed(domain.name for domain in domains)} pooled"
    if not all(own):
        train = _class_folders([*map(scans.unwrapped, domains)], str(root))
        return Source(str(root), f"{root} as <domain>/<class>/<image>, {pooled}", train)
    sources = [*filter(None, own)]
    tests = [source.test for source in sources if source.test]
    return Source(
        str(root),
        f"{root} as <domain>/<split>/<class>/<image>, {pooled}",
        rows.joined(str(root), [source.train for source in sources]),
        rows.joined(f"the test folders of {root}", tests) if tests else None,
    )


def _splits_in_classes(root: Path, classes: Sequence[Path]) -> Source:
    by_split: dict[str | None, dict[str, list[Path]]] = collections.defaultdict(dict)
    for folder in classes:
        for inner in scans.subfolders(folder):
            own = by_split[names.split_of(inner.name)]
            own.setdefault(names.class_name(folder.name), []).append(inner)
    train = by_split.pop(names.TRAIN, {})
    if not classes or len(train) < len(classes):
        raise UserError(f"Each folder in {root} needs a train/, as in <class>/train/<image>.")
    test = by_split.pop(names.TEST, None) or by_split.pop(names.VALIDATION, None)
    left = [folder for split in by_split.values() for own in split.values() for folder in own]
    strays = [path for folder in (root, *classes) for path in _strays(folder)]
    return Source(
        str(root),
        f"{root} as <class>/<split>/<image>",
        Split(str(root), train, _skipped(strays), len(strays)),
        Split(f"the test folders of {root}", test) if test else None,
        (f"Left out {names.listed(left)}.",) if left else (),
    )


def _class_folders(parents: Sequence[Path], name: str) -> Split:
    """Takes the subfolders of all `parents` as classes."""
    classes, strays, warnings = collections.defaultdict(list), [], []
    for parent in parents:
        if not (folders := scans.subfolders(parent)):
            packed = [*filter(archives.is_named_as_archive, scans.children(parent))]
            advice = f" To read an archive, give its path: {packed[0]}." if packed else ""
            raise UserError(f"{parent} holds no class folders. {EXPECTED}{advice}")
        for folder in folders:
            if names.means_unlabelled(folder.name):
                warnings.append(f"Left out {folder}, whose name says that it has no labels.")
            elif not names.is_for_lists(folder.name) or scans.holds_images(folder):
                classes[names.class_name(folder.name)].append(folder)
        strays += _strays(parent)
        warnings += scans.links_back(parent)
    return Split(name, dict(classes), (*warnings, *_skipped(strays)), len(strays))


def _refuse_doubts(root: Path, folders: Sequence[Path], known: set[str], taken: str) -> None:
    """Raises if `folders`, which the layout `taken` reads as classes, could be something else."""
    if all(names.likeness(folder.name) in known for folder in folders):
        return
    outer = names.listed(folder.name for folder in folders)
    inner = [own for folder in folders for own in scans.branches(folder)]
    repeated = _repeated(folders)
    others = {"domains": f"the classes are {names.listed(sorted({own.name for own in inner}))}"}
    if repeated:
        doubt = f"The folders in {root} repeat the same subfolders"
        if taken == "classes" and names.TRAIN in (kinds := {*map(names.split_of, repeated)}):
            if kinds & {names.TEST, names.VALIDATION}:
                in_classes = {"splits-in-classes": "the same, but only each train/ is learned"}
                others = in_classes | (others if None in kinds or _repeated(inner) else {})
        elif taken == "classes":
            others["splits"] = "the same, but the largest folder is learned and the next scored on"
    elif len(folders) == 1 and inner:
        doubt = f"{root} holds one folder, which holds others"
    elif len(inner) > len(folders) and all(map(_is_under_its_letter, inner)):
        doubt = f"The folders in {root} sort others by their first letter"  # As SUN397's do.
    elif any(names.is_generic(folder.name) for folder in folders) and all(
        names.is_generic(folder.name) or names.is_annotation(folder.name) for folder in folders
    ):
        raise rows.NoLabels(
            f"{root} holds {outer}, which would hardly name classes. {EXPECTED}\n"
            f"If they do, say so with --layout={taken}."
        )
    else:
        return
    readings = {taken: f"the classes are {outer}"} | others
    lines = [f"  --layout={layout}: {meaning}" for layout, meaning in readings.items()]
    raise rows.Ambiguous("\n".join([f"{doubt}, so it can be read in several ways:", *lines]))


def _is_under_its_letter(folder: Path) -> bool:
    return folder.name[0] == folder.parent.name and folder.name[:3].isalpha()


def _repeated(folders: Sequence[Path]) -> list[str]:
    """Returns the names that recur under half of `folders` or more, if those could be classes."""
    inner = [{names.likeness(own.name) for own in scans.branches(folder)} for folder in folders]
    counts = collections.Counter(name for own in inner for name in own)
    sharing = sum(any(counts[name] > 1 for name in own) for own in inner)
    is_common = len(counts) > 1 and 2 * sharing >= len(folders)
    return [name for name, count in counts.items() if count > 1 and is_common]


def _hold_known_classes(folders: Sequence[Path], known: set[str]) -> bool:
    """Whether a model knows none of `folders`, but what each of them holds."""
    return bool(known and folders) and all(
        names.likeness(folder.name) not in known and _are_known(scans.branches(folder), known)
        for folder in folders
    )


def _are_known(folders: Iterable[Path], known: set[str]) -> bool:
    """Whether a model knows two of `folders`, or half. One name in many may be chance."""
    found = [names.likeness(folder.name) in known for folder in folders]
    return any(found) and sum(found) >= min(2, len(found) / 2)


def _strays(folder: Path) -> list[Path]:
    return [p for p in scans.children(folder) if scans.is_named_as_image(p) and not p.is_dir()]


def _skipped(strays: Sequence[Path]) -> tuple[str, ...]:
    if not strays:
        return ()
    return (f"Skipped {len(strays):,} image(s) in no class folder, such as {names.few(strays)}.",)
