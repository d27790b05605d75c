"""Names the formats that clvit recognises but does not read, with the way to convert each."""

import re
from pathlib import Path

from clvit.data.sources.rows import Ambiguous

_CROP = "Crop each object into a folder for its class, or write a CSV with the columns file,label"
_WRITE = "and write a CSV with the columns file,label, or a folder for each class"
# Each pattern is matched against a file's name, a line break, and the start of its content.
_FORMATS = (
    (r'.*\.json\n\s*\{(?s:.*)"(images|annotations|categories)"\s*:\s*\[\s*\{', "COCO", _CROP),
    (r'.*\.json\n(?s:.*)"shapes"\s*:', "LabelMe", _CROP),
    (r".*\.xml\n(?s:.*)<annotations>", "CVAT", "Export it again in CVAT's ImageNet format"),
    (r".*\.xml\n(?s:.*)<annotation[ >]", "Pascal VOC", _CROP),
    (r".*\.txt\n\d+( [01]\.\d+){4}", "YOLO", _CROP),
    (r".*\.(xls|xlsb|ods|numbers)\n", "a spreadsheet's", "Save it as xlsx or CSV"),
    (r".*\.mat\n", "MATLAB's", f"Load it with scipy.io.loadmat, {_WRITE}"),
    (r".*\.(tfrecords?(-.*)?|mdb|rec)\n", "a record", f"Read it with its own library, {_WRITE}"),
    (r".*\.arrow\n", "Hugging Face's Arrow", "Convert it with load_from_disk(...).to_parquet(...)"),
    (r".*\.(npy|npz|h5|hdf5|pkl)\n", "an array", "Load it, and call model.learn(images, labels)"),
    (r".*\.(7z|rar)\n", "an archive", "Unpack it and give the folder"),
)


def problem(path: Path, start: str) -> Ambiguous | None:
    """Returns the error for a file that has this `start`, if it is in such a format."""
    for pattern, name, advice in _FORMATS:
        if re.match(pattern, f"{path.name.lower()}\n{start}"):
            return Ambiguous(f"{path} is in {name} format, which clvit does not read. {advice}.")
    return None
