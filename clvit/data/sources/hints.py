"""What a user may say about how a source is to be read."""

import dataclasses
import io

from clvit.errors import UserError, did_you_mean

LAYOUTS = ("auto", "classes", "splits", "domains", "splits-in-classes", "table")
TWINS = ("same", "different")


@dataclasses.dataclass(frozen=True)
class Hints:
    """What a user may say about a source. An empty value leaves it to the reader.

    Attributes:
        layout: What a folder's subfolders are: one of `LAYOUTS`.
        images: The folder or archive in which a table's images lie.
        path_column: The name, or the number from 1, of the column that names the images.
        label_column: The name or the number of the column that holds their classes.
        group_column: The name or the number of the column that holds their scenes or patients.
        encoding: The code page of a table, or of an archive's names, that is not in Unicode.
        label: The class of every image in the source.
        twins: Whether classes that are spelled nearly alike are the same: one of `TWINS`.
    """

    layout: str = "auto"
    images: str = ""
    path_column: str = ""
    label_column: str = ""
    group_column: str = ""
    encoding: str = ""
    label: str = ""
    twins: str = ""

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise UserError(
                f"There is no layout {self.layout}.{did_you_mean(self.layout, LAYOUTS)} "
                f"The layouts are {', '.join(LAYOUTS)}."
            )
        if self.is_for_table and self.layout not in ("auto", "table"):
            raise UserError(
                f"The layout {self.layout} reads no table, so it takes no images or columns."
            )
        if self.label and (self.is_for_table or self.layout != "auto" or not self.label.strip()):
            raise UserError("--label takes one class's name, and no layout or columns beside it.")
        if self.twins not in ("", *TWINS):
            raise UserError(f"--twins is {' or '.join(TWINS)}, and not {self.twins}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"There is no --encoding={self.encoding}. Try cp1252 or gbk.") from None

    @property
    def is_for_table(self) -> bool:
        """Whether the user expects the labels to come from a table."""
        columns = self.path_column, self.label_column, self.group_column
        return self.layout == "table" or any((self.images, *columns))
