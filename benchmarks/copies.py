"""Measures how well and how fast near-copies are found among a data set's images.

python -m benchmarks.copies --source=cifar100 --copies=40000

That command finds 100.0% of the mirrored, enlarged JPEG copies, and joins 81 of CIFAR-100's own
60,000 images to another.
"""

import argparse
import io
import time

import numpy as np
from PIL import Image, ImageOps

from clvit.data.examples import Examples, Pixels
from clvit.data.images import decoder, near_duplicates
from clvit.data.sources import datasets

_DECODING = decoder.Decoding(448)


def copy_of(pixels: Pixels) -> Pixels:
    """Mirrors a picture, enlarges it by half, and saves it as a JPEG."""
    image = ImageOps.scale(ImageOps.mirror(Image.fromarray(pixels)), 1.5)
    image.save(file := io.BytesIO(), "jpeg", quality=75)
    return decoder.from_memory(file.getvalue(), _DECODING)


def main() -> None:
    """Prints what was found."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="cifar100")
    parser.add_argument("--copies", type=int, default=40_000)
    arguments = parser.parse_args()
    dataset = datasets.load(arguments.source, _DECODING)
    examples = Examples.joined([dataset.train, dataset.test])
    count, made = len(examples), min(arguments.copies, len(examples))
    prints = np.stack(
        [near_duplicates.fingerprint(examples.read(i)) for i in range(count)]
        + [near_duplicates.fingerprint(copy_of(examples.read(i))) for i in range(made)]
    )
    start = time.process_time()
    group = near_duplicates.groups(prints)
    print(f"Searched {len(prints):,} images in {time.process_time() - start:.0f} CPU seconds.")
    print(f"Found {np.mean(group[count:] == group[:made]):.1%} of the {made:,} copies.")
    print(f"{count - len(set(group[:count])):,} of the set's own {count:,} were joined to another.")


if __name__ == "__main__":
    main()
