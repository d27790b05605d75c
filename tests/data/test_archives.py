import gc
import pickle
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from clvit.data.sources import archives
from clvit.errors import UserError
from tests.data.test_layouts import read, warnings
from tests.helpers import write_images


def packed(tmp_path, kind):
    write_images(tmp_path / "pets", {"cat": 2, "dog": 3})
    return Path(shutil.make_archive(str(tmp_path / "packed"), kind, tmp_path, "pets"))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_members_are_read_in_place_and_in_other_processes(tmp_path, monkeypatch, kind):
    archive = packed(tmp_path, kind)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    before = sorted(tmp_path.rglob("*"))
    assert read(archive) == read(archive, known=["bird"]) == [{"cat": 2, "dog": 3}]
    member = archives.enter(archive / "pets/dog/1.png")
    content = (tmp_path / "pets/dog/1.png").read_bytes()
    assert pickle.loads(pickle.dumps(member)).read_bytes() == content
    del member
    gc.collect()
    # multiprocessing keeps a socket there, to hand over open files.
    assert sorted(path for path in tmp_path.rglob("*") if "pymp-" not in str(path)) == before


@pytest.mark.parametrize(("kind", "share"), [("zip", 0.5), ("gztar", 0.5), ("gztar", 0.99)])
def test_a_cut_archive_is_refused(tmp_path, kind, share):
    content = (archive := packed(tmp_path, kind)).read_bytes()
    archive.write_bytes(content[: int(share * len(content))])
    with pytest.raises(UserError, match="cut short"):
        read(archive)


def test_a_tar_that_is_cut_between_two_members_is_refused(tmp_path):
    with tarfile.open(archive := packed(tmp_path, "tar")) as tar:
        last = tar.getmembers()[-1].offset
    archive.write_bytes(archive.read_bytes()[:last])
    with pytest.raises(UserError, match="cut short"):
        read(archive)


def test_zips_from_macos_and_windows(tmp_path, caplog):
    image = (write_images(tmp_path, {"a": 1}) / "a/0.png").read_bytes()
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as file:
        for name in ("cafXXX/0.png", "dog\\0.png", "../dog/1.png", "__MACOSX/dog/._0.png"):
            file.writestr(name, image)
        file.writestr("dog/damaged.png", b"12345678")
    content = archive.read_bytes().replace(b"XXX", "e\u0301".encode())  # Not marked as UTF-8.
    archive.write_bytes(content.replace(b"12345678", b"87654321"))
    assert read(archive) == [{"café": 1, "dog": 2}]
    assert f"Skipped {archive}/dog/damaged.png: the archive does not give it" in warnings(caplog)


def test_links_in_a_tar_stay_inside_it(tmp_path, caplog):
    write_images(tmp_path, {"pets/cat": 1, "pets/dog": 1, "private": 1})
    (tmp_path / "pets/dog/same.png").symlink_to("0.png")
    (tmp_path / "pets/dog/out.png").symlink_to(tmp_path / "private/0.png")
    archive = shutil.make_archive(str(tmp_path / "a"), "tar", tmp_path / "pets")
    assert read(Path(archive)) == [{"cat": 1, "dog": 2}] and "out.png" in warnings(caplog)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_ENTRIES": 4}, "more than 4 entries"),
        ({"MAX_BYTES": 500}, "unpacks to more than .* GB"),
        ({"MAX_MEMBER_BYTES": 500, "MAX_EXPANSION": 0}, "times its size"),
    ],
)
def test_limits(tmp_path, monkeypatch, kind, limits, message):
    for name, value in limits.items():
        monkeypatch.setattr(archives, name, value)
    with pytest.raises(UserError, match=message):
        read(packed(tmp_path, kind))
