import numpy as np
import pytest

from clvit.graphs import nodes, quantising, writing
from clvit.graphs.translation import translate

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


def test_no_sum_of_two_products_overflows_16_bits(product):
    (step,) = (node for node in nodes.in_order([product]) if node.op == "MatMulInteger")
    levels = step.inputs[1].attributes["value"].astype(int).reshape(32, 2, 8)
    worst = np.maximum(levels.clip(0).sum(axis=1), (-levels).clip(0).sum(axis=1)).max(axis=0)
    assert (255 * worst < 2**15).all() and (np.delete(worst, 3) >= 126).all()
