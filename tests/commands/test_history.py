"""A model's dated changes."""

import datetime
import shutil

import clvit
from clvit.commands import main
from tests.helpers import ROOT
from tests.small_models import small_model, write_digits


def listed(folder, capsys):
    capsys.readouterr()
    assert main(["history", str(folder)]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    return [(line[:19].strip(), *line[19:].split(maxsplit=1)) for line in lines]


def test_every_change_is_listed_until_it_is_undone_and_forgetting_drops_the_names(tmp_path, capsys):
    start, folder = datetime.datetime.now().replace(microsecond=0), tmp_path / "model"
    model = small_model()
    model.learn(photos := write_digits(tmp_path / "alice", dict.fromkeys("014", 3)))
    model.rename("4", "four")
    model.save(folder)
    assert main(["classes", str(folder), "remove", "four"]) == 0
    dates, classes, changes = zip(*listed(folder, capsys), strict=True)
    assert changes == ("Learning 9 images from alice", "Renaming 4 to four", "Removing four")
    assert classes == ("3", "3", "2")
    assert start <= datetime.datetime.fromisoformat(dates[0]) <= datetime.datetime.now()
    assert main(["classes", str(folder), "undo"]) == 0
    assert clvit.load(folder).history == model.history

    assert main(["forget", str(folder), str(photos / "0/0.png")]) == 0
    changes = [change for _, _, change in listed(folder, capsys)]
    assert changes == ["Learning images", "Editing classes", "Forgetting images"]


def test_a_released_model_knows_only_its_last_change(tmp_path, capsys):
    shutil.unpack_archive(ROOT / "tests/formats/2/learned.tar.xz", tmp_path)
    folder = next(tmp_path.rglob("record.json")).parent
    ((date, classes, _),) = listed(folder, capsys)
    assert (date, int(classes)) == ("unknown", len(clvit.load(folder).classes))
