"""The decoder that an export ships gives the pixels that `predict` reads, without clvit."""

import dataclasses
import io
import re
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import clvit
from clvit.api.loading import open_model
from clvit.commands import main
from clvit.data.images import decoder, pixel_ranges
from clvit.export import contents as export_contents
from clvit.export import self_check
from tests.helpers import shared_data


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def files_of_every_kind():
    rng = np.random.default_rng(0)
    deep = rng.integers(2**16, size=(50, 75, 4), dtype=np.uint16)
    rgba = Image.fromarray(np.uint8(deep >> 8))
    drawing = Image.merge("RGBA", [*[Image.new("L", rgba.size, 255)] * 3, rgba.getchannel("A")])
    # An sRGB profile whose red and green are swapped.
    profile = imagecodecs.cms_profile("srgb")
    profile = profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    exif, turned = Image.Exif(), []
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        turned += [saved(rgba.convert("RGB"), kind, exif=exif) for kind in ("JPEG", "TIFF")]
    return [
        *turned,
        *(saved(rgba.convert(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGBA")),
        *(saved(rgba, kind) for kind in ("WEBP", "GIF", "AVIF")),
        saved(drawing, "PNG"),
        saved(rgba.convert("CMYK"), "JPEG"),
        saved(rgba.convert("RGB").resize((640, 333)), "JPEG", icc_profile=profile),
        saved(rgba, "PNG", icc_profile=b"damaged"),
        *(imagecodecs.png_encode(deep[..., :count].copy()) for count in (1, 2, 3, 4)),
        imagecodecs.png_encode(deep[..., :3] >> 4),
        tiff(deep[..., 0], photometric="miniswhite"),
        tiff(deep, photometric="rgb", extrasamples=["unassalpha"]),
        tiff(deep[..., :3].transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        tiff(np.float32(deep[..., 0] / 2**16), extratags=[(0x0112, "H", 1, 6)]),
        tiff(np.float32(deep[..., 0] / 2**8)),
        b"P5 75 50 1023\n" + (deep[..., 0] >> 6).astype(">u2").tobytes(),
        *self_check.sample_files(None)[3:],
    ]


@pytest.fixture(scope="module", params=["made", "real"])
def contents(request):
    if request.param == "made":
        return files_of_every_kind()
    return [path.read_bytes() for path in shared_data("awkward").iterdir() if path.suffix != ".txt"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("decoding", "crop", "stretch"),
    [
        (decoder.Decoding(32, "auto", True, "contrast"), 1, False),
        (decoder.Decoding(32, "0:4095", True, "black"), 0.8, True),
        (decoder.Decoding(64), 0.875, False),
    ],
)
def test_the_decoder_gives_clvits_pixels(decoding, crop, stretch, contents, model_dir):
    predictor, _ = open_model(model_dir)
    transform = dataclasses.replace(
        predictor.backbone.transform, eval_crop=crop, eval_stretch=stretch
    )
    backbone = dataclasses.replace(predictor.backbone, decoding=decoding, transform=transform)
    exec(export_contents.decoder(dataclasses.replace(predictor, backbone=backbone)), shipped := {})
    for place, content in enumerate(contents):
        try:
            expected = decoder.read(content, decoding)
        except pixel_ranges.Unknown:
            with pytest.raises(ValueError, match="black and white"):
                shipped["read_image"](content)
            continue
        np.testing.assert_array_equal(shipped["read_image"](content), expected, f"file {place}")
        np.testing.assert_array_equal(shipped["read_square"](content), transform.plain(expected))


def test_the_readmes_snippet_reads_transparent_and_deep_files(model_dir, held_out, tmp_path):
    assert main(["export", str(model_dir), f"--out={tmp_path}", "--format=onnx"]) == 0
    picture = Image.open(held_out / "4/100.png").resize((60, 50))
    Image.fromarray(np.asarray(picture.convert("L")) * np.uint16(500)).save(tmp_path / "deep.png")
    picture.putalpha(40)
    picture.save(tmp_path / "clear.png")
    (snippet,) = re.findall(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)
    names = ("deep.png", "clear.png")
    code = (
        "import os, sys; os.environ['ORT_DISABLE_TELEMETRY'] = '1'; sys.modules['clvit'] = None\n"
    )
    code += "".join(snippet.replace("new.jpg", name) for name in names)
    lines = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    answers = clvit.load(model_dir).predict([tmp_path / name for name in names], unknown=True)
    for line, answer in zip(lines.splitlines(), answers, strict=True):
        label, *numbers = line.split()
        assert label == next(iter(answer.top))
        assert [*map(float, numbers)] == pytest.approx(
            [answer.probability, answer.novelty], abs=1e-3
        )


def test_a_decoder_that_disagrees_stops_the_export(model_dir, tmp_path, monkeypatch, capsys):
    plain = b"""
import io, numpy, PIL.Image
read_image = lambda content: numpy.asarray(PIL.Image.open(io.BytesIO(content)).convert("RGB"))
"""
    monkeypatch.setattr(export_contents, "decoder", lambda predictor: plain)
    assert main(["export", str(model_dir), f"--out={tmp_path / 'out'}", "--format=onnx"]) == 2
    assert "decoder does not read" in capsys.readouterr().err and not (tmp_path / "out").exists()
