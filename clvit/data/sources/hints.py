"""What a user may say about how a source is to be read."""

import dataclasses

from clvit.errors import UserError, did_you_mean

LAYOUTS = ("auto", "classes", "splits", "domains", "splits-in-classes", "table")


@dataclasses.dataclass(frozen=True)
class Hints:
    """What a user may say about a source. An empty value leaves it to the reader.

    Attributes:
        layout: What a folder's subfolders are: one of `LAYOUTS`.
        images: The folder or archive in which a table's images lie.
        path_column: The name, or the number from 1, of the column that names the images.
        label_column: The same, for their classes.
    """

    layout: str = "auto"
    images: str = ""
    path_column: str = ""
    label_column: str = ""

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

    @property
    def is_for_table(self) -> bool:
        """Whether the user expects the labels to come from a table."""
        return self.layout == "table" or any((self.images, self.path_column, self.label_column))
