"""docs/reference.md is generated from the code, and covers every config key."""

from clvit.config import default_config, loading
from tests.manual import reference


def test_every_key_has_one_description():
    assert sorted(reference.described_keys()) == sorted(loading.flatten(default_config()))


def test_the_page_is_current():
    assert reference.PAGE.read_text() == reference.text(), "Run python -m tests.manual.reference"
