import numpy as np
import pytest

from clvit.inference.graphs import nodes, quantising, writing
from clvit.inference.graphs.translation import translate

RNG = np.random.default_rng(0)
KERNEL = (RNG.normal(size=(64, 8)) * np.geomspace(1e-3, 1, 8)).astype(np.float32)
KERNEL[:, 3] = 0


@pytest.fixture(scope="module")
def product():
    rows = nodes.given("rows", (5, 64), np.float32)
    exact = translate(lambda weights, x: x @ weights["kernel"], {"kernel": KERNEL}, rows)
    return writing.folded({"product": quantising.in_8_bits(exact, float_layers=0)})["product"]


def test_each_image_and_each_column_has_its_own_scale(product):
    batch = nodes.given("batch", (5, 64), np.float32)
    session = writing.session_of({"all": writing.image_by_image(product, batch)})
    rows = (RNG.normal(size=(3, 5, 64)) * [[[1e-3]], [[1]], [[1e3]]]).astype(np.float32)
    (together,), exact = session.run(None, {"batch": rows}), rows @ KERNEL
    np.testing.assert_array_equal(together[:1], session.run(None, {"batch": rows[:1]})[0])
    sizes = np.linalg.norm(rows, axis=2, keepdims=True) * np.linalg.norm(KERNEL, axis=0)
    assert (abs(together - exact) <= 0.01 * sizes).all() and (together != exact).any()


def test_an_outlier_token_leaves_the_others_their_precision(product):
    rows = RNG.normal(size=(1, 5, 64)).astype(np.float32)
    rows[0, 0, 7] = 1e4
    (rounded,), exact = writing.session_of({"y": product}).run(None, {"rows": rows}), rows @ KERNEL
    errors = np.linalg.norm(rounded - exact, axis=2) / np.linalg.norm(exact, axis=2)
    assert (errors[0, 1:] < 0.05).all()


def test_an_outlier_channel_leaves_the_others_their_precision():
    rows, kernel = RNG.normal(size=(1, 50, 64)).astype(np.float32), KERNEL.copy()
    rows[..., 7], kernel[7] = 100, 0
    x = nodes.given("rows", (50, 64), np.float32)
    exact = translate(lambda weights, x: x @ weights["kernel"], {"kernel": kernel}, x)
    session = writing.session_of({"y": quantising.in_8_bits(exact, float_layers=0)})
    error = np.linalg.norm(session.run(None, {"rows": rows})[0] - rows @ kernel)
    assert error < 0.09 * np.linalg.norm(rows @ kernel)


def test_the_first_layers_stay_in_float32():
    def network(weights, x):
        for _ in range(5):
            x = abs(x @ weights["kernel"])
        return x

    x = nodes.given("rows", (5, 8), np.float32)
    order = nodes.in_order([quantising.in_8_bits(translate(network, {"kernel": KERNEL[:8]}, x))])
    layers = [node.op for node in order if node.op == "MatMulInteger" or _reads_a_weight(node)]
    assert layers == ["MatMul"] * 3 + ["MatMulInteger"] * 2


def _reads_a_weight(node):
    return node.op == "MatMul" and node.inputs[1].op == "Weight"


def test_no_sum_of_two_products_overflows_16_bits(product):
    (step,) = (node for node in nodes.in_order([product]) if node.op == "MatMulInteger")
    levels = step.inputs[1].attributes["value"].astype(int).reshape(32, 2, 8)
    worst = np.maximum(levels.clip(0).sum(axis=1), (-levels).clip(0).sum(axis=1)).max(axis=0)
    assert (255 * worst < 2**15).all() and (np.delete(worst, 3) >= 126).all()
