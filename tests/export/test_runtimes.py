"""An ONNX export gives `predict`'s answers on other runtimes than the one that checked it."""

import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import clvit
from clvit.commands import main
from clvit.data.augment.transforms import Transform
from clvit.data.images import decoder
from clvit.inference.graphs import nodes, resizing, writing
from tests.helpers import ROOT

# Each reads image0.bin and so on in the working folder, and prints each one's first output.
PYTHON = """
import json, os, sys
import numpy as np
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.
{start}
shapes = json.loads(sys.argv[1])
images = [np.fromfile(f"image{{k}}.bin", np.uint8).reshape(one) for k, one in enumerate(shapes)]
print(json.dumps([run(image)[0].ravel().tolist() for image in images]))
"""
ONNX_RUNTIME = """
import onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
run = lambda image: session.run(None, {"image": image})
"""
OPENVINO = """
import openvino
run = openvino.Core().compile_model("model.onnx", "CPU", SETTINGS)
"""
JAVASCRIPT = """
const fs = require("fs"), ort = require("onnxruntime-web");
ort.env.wasm.numThreads = 1;
(async () => {
  const session = await ort.InferenceSession.create(fs.readFileSync("model.onnx"));
  const results = [];
  for (const [k, shape] of JSON.parse(process.argv[1]).entries()) {
    const image = new ort.Tensor("uint8", new Uint8Array(fs.readFileSync(`image${k}.bin`)), shape);
    results.push(Array.from((await session.run({image}))[session.outputNames[0]].data));
  }
  console.log(JSON.stringify(results));
})();
"""
# The model's short side is 32, so the larger ones are reduced first.
SIZES = ((16, 16), (30, 21), (90, 70), (700, 500), (481, 1203))


def command_of(runtime):
    if runtime == "onnxruntime":
        return [sys.executable, "-c", PYTHON.format(start=ONNX_RUNTIME)]
    if runtime.startswith("openvino"):
        if not importlib.util.find_spec("openvino"):
            pytest.skip("OpenVINO is not installed: pip install -r tests/requirements.txt")
        settings = {} if runtime == "openvino_defaults" else {"INFERENCE_PRECISION_HINT": "f32"}
        start = OPENVINO.replace("SETTINGS", repr(settings))
        return [sys.executable, "-c", PYTHON.format(start=start)]
    find = ["node", "-p", "require.resolve('onnxruntime-web')"]
    found = shutil.which("node") and subprocess.run(
        find, cwd=ROOT / "tests", capture_output=True, text=True
    )
    if not found or found.returncode:
        pytest.skip("onnxruntime-web is not installed: npm install --prefix tests")
    return ["node", "-e", JAVASCRIPT.replace('"onnxruntime-web"', json.dumps(found.stdout.strip()))]


@pytest.fixture(scope="module")
def pictures(held_out):
    paths = sorted(held_out.rglob("10[01].png"))
    return [np.asarray(Image.open(path).resize(size)) for path in paths for size in SIZES]


@pytest.fixture(scope="module", params=["float32", "int8"])
def export(request, model_dir, tmp_path_factory):
    out, flags = tmp_path_factory.mktemp(request.param), ["--int8"] * (request.param == "int8")
    assert main(["export", str(model_dir), f"--out={out}", "--format=onnx", *flags]) == 0
    return out


OTHERS = ("openvino", "openvino_defaults", "onnxruntime-web")  # The defaults may be bfloat16.
on_each_runtime = pytest.mark.parametrize(
    "runtime", ["onnxruntime", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)


def run_on(runtime, folder, pictures):
    for k, picture in enumerate(pictures):
        picture.tofile(folder / f"image{k}.bin")
    shapes = json.dumps([(1, *picture.shape) for picture in pictures])
    done = subprocess.run(
        [*command_of(runtime), shapes], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return np.array(json.loads(done.stdout))


@on_each_runtime
def test_each_runtime_resizes_large_photographs_as_pillow_does(runtime, tmp_path):
    transform = Transform(224, "padded", 0, False, "none", 0, 0.875)
    image = nodes.given("image", ("height", "width", 3), np.uint8)
    model = writing.as_model({"pixels": resizing.resized(image, transform, short_side=448)})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    photograph = Image.fromarray(load_sample_image("china.jpg"))
    pictures = [np.asarray(photograph.resize(size)) for size in ((597, 448), (1001, 1333))]
    expected = [
        transform.plain(decoder.read(one, decoder.Decoding(448))).ravel() for one in pictures
    ]
    gaps = abs(run_on(runtime, tmp_path, pictures) - expected)
    assert gaps.mean() < 0.5 and np.quantile(gaps, 0.999) <= 3


@on_each_runtime
def test_each_runtime_answers_as_predict_does(runtime, export, model_dir, pictures):
    theirs = run_on(runtime, export, pictures)
    classes = json.loads((export / "classes.json").read_bytes())["classes"]
    ours = clvit.load(model_dir).predict(pictures, top_k=len(classes))
    assert [classes[column] for column in theirs.argmax(axis=1)] == [one.label for one in ours]
    expected = [[one.top[name] for name in classes] for one in ours]
    np.testing.assert_allclose(theirs, expected, atol=0.01)
