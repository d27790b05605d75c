import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo

from clvit.training import devices, flops
from tests.helpers import TINY_VIT


def test_products_count_in_every_turn_of_a_loop_and_on_every_device():
    def thrice(x):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ np.ones((5, 5))), None), x, length=3)[0]

    copies = devices.replicate(np.ones((2, 5), np.float32))
    assert flops.count(devices.parallel(thrice), copies) == jax.device_count() * 3 * 2 * 2 * 5 * 5


def test_unused_products_do_not_count_and_an_open_loop_takes_the_turns_given():
    def looped(x, count):
        x.T @ x
        return jax.lax.fori_loop(0, count, lambda _, x: x @ np.ones((5, 5)), x)

    assert flops.count(looped, jnp.ones((2, 5)), 7, turns=7) == 7 * 2 * 2 * 5 * 5


def test_a_strided_convolutions_two_gradients_each_cost_as_much_as_itself():
    def total(images, kernel):
        return jax.lax.conv(images, kernel, (2, 2), "SAME").sum()

    arguments, forward = (jnp.ones((2, 3, 8, 8)), jnp.ones((5, 3, 3, 3))), 2 * (2 * 5 * 4 * 4) * 27
    assert flops.count(total, *arguments) == forward
    assert flops.count(jax.value_and_grad(total, (0, 1)), *arguments) == 3 * forward


def test_a_run_that_trains_only_its_heads_counts_their_two_products(runner):
    own = "method=frozen", "head=concatenated", "frozen.views=1", "measure.drift=false"
    results = runner(TINY_VIT, *own, "measure.flops=true", "batch_size=8")[0]
    tasks, steps, batch, width, columns = 3, 2 * 24 // 8, 8, 16, 2
    assert results["training_flops"] == tasks * steps * 2 * (2 * batch * width * columns)


def test_cudnns_attention_counts_as_the_plain_routine_does(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(fused_attention_stablehlo, "is_cuda_compute_capability_equal", bool)

    def count(implementation):
        def total(*qkv):
            return jax.nn.dot_product_attention(*qkv, implementation=implementation).sum()

        qkv = [jnp.ones((2, 10, 3, 8), jnp.bfloat16)] * 3
        return flops.count(total, *qkv), flops.count(jax.value_and_grad(total, (0, 1, 2)), *qkv)

    assert count("cudnn") == count("xla") == (2 * 2 * 2 * 3 * 10 * 10 * 8, 6 * 2 * 2 * 3 * 800)
