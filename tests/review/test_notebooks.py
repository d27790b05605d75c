"""What a notebook shows of the results."""

import base64
import io
import pickle
import re
import shutil

import pytest
from PIL import Image

import clvit
from clvit.review.discovery import Groups
from clvit.review.explanations import Explanations
from clvit.review.findings import Findings
from tests.small_models import write_digits


def colours_in(html):
    found = re.findall(r'base64,([^"]+)', html)
    return [Image.open(io.BytesIO(base64.b64decode(one))).getpixel((0, 0)) for one in found]


def test_findings_show_their_images_and_names_stay_text(model_dir, tmp_path):
    model, folder = clvit.load(model_dir), write_digits(tmp_path / "new", {"0": 2, "6": 2}, 90)
    wrong = (folder / "6/90.png").rename(folder / "0/<b>.png")
    model.rename("6", "<script>")
    found = model.audit(shutil.make_archive(folder, "zip", folder))
    assert pickle.loads(pickle.dumps(found)) == found == [*found]
    html = found._repr_html_()
    assert "Doubtful labels: 1" in html and "&lt;script&gt;" in html and "<script>" not in html
    assert colours_in(html)[0] == pytest.approx(Image.open(wrong).getpixel((0, 0)), abs=16)
    assert "0/&lt;b&gt;.png" in found[0]._repr_html_()


def test_long_results_are_cut_short_and_need_no_files():
    html = Findings([clvit.Finding("gone.png", "a", "outlier", "", 3.0)] * 2000)._repr_html_()
    assert html.count("gone.png") == 10 and "1,990 more outliers" in html
    group = clvit.Group("group-01", [f"{k}.png" for k in range(2000)], "a")
    assert "'2.png' and 1,997 more" in repr(group) and "2,000 image(s)" in group._repr_html_()
    assert "5 more groups" in Groups([group] * 25)._repr_html_()
    assert "No group" in Groups()._repr_html_()


def test_an_explanation_is_its_picture():
    Image.new("RGB", (1, 1), (1, 2, 3)).save(png := io.BytesIO(), "png")
    why = clvit.Explanation("a", 0.5, None, [], png.getvalue())
    assert why._repr_png_() == png.getvalue()
    html = Explanations([why] * 7)._repr_html_()
    assert colours_in(html) == [(1, 2, 3)] * 5 and "2 more" in html and "50%" in html
