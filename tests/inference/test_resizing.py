import numpy as np
import pytest

from clvit.data.augment.transforms import Transform
from clvit.data.images import decoder
from clvit.inference.graphs import nodes, resizing, writing


@pytest.mark.parametrize(("crop", "stretch"), [(1, False), (0.875, False), (0.8, True)])
def test_the_graph_gives_pillows_pixels(crop, stretch):
    transform, rng = (
        Transform(24, "padded", 0, False, "none", 0, crop, stretch),
        np.random.default_rng(0),
    )
    image = nodes.given("image", ("height", "width", 3), np.uint8)
    session = writing.session_of({"pixels": resizing.resized(image, transform, short_side=48)})
    for size in [(24, 24), (1, 1), (3, 200), (48, 49), *rng.integers(5, 300, size=(20, 2))]:
        # Noise shows a shift by a fraction of a pixel, which a photograph would hide.
        batch = rng.integers(50, 200, size=(2, *size, 3), dtype=np.uint8)
        expected = [transform.plain(decoder.read(one, decoder.Decoding(48))) for one in batch]
        gaps = abs(session.run(None, {"image": batch})[0].astype(int) - expected)
        # Pillow 13 may take the columns' pass first, and then rounds a fifth of them otherwise.
        assert gaps.max() <= 2 and gaps.mean() < 0.3, size
