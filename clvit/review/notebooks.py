"""The HTML with which a notebook shows the results of `audit`, `discover` and `explain`."""

import base64
import contextlib
from collections.abc import Sequence

from clvit.data.images import pixel_ranges
from clvit.data.images.decoder import Decoding
from clvit.data.sources import archives, scans
from clvit.errors import UserError
from clvit.review import pages
from clvit.storage import files

_SIDE = 80


def html(macro: str, result: object) -> str:
    """Renders `result` by a macro of notebook.html. The macros limit how much they show."""
    helpers = {"thumbnails": _thumbnails, "base64": lambda png: base64.b64encode(png).decode()}
    module = pages.TEMPLATES.get_template("notebook.html").make_module(helpers)
    return str(getattr(module, macro)(result))


def _thumbnails(paths: Sequence[str]) -> dict[str, str]:
    """Reads the files only now, so that a result holds nothing but text and numbers."""
    with contextlib.suppress(UserError):  # An archive may have been damaged since.
        images = map(scans.reference, archives.enter_all(map(files.as_path, paths)))
        jpegs = pages.thumbnails(images, Decoding(_SIDE, pixel_ranges.MEASURE), _SIDE)
        return dict(zip(paths, jpegs, strict=True))
    return {}
