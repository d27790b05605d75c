"""cuDNN's attention is kept only if it agrees and is faster. XLA's routine stands in for it."""

import jax
import pytest

from clvit import hardware
from clvit.models import self_attention
from clvit.runs import attention_trial, experiment
from clvit.runs.plan import make_plan
from tests.helpers import TINY, TINY_VIT, dying_after_save, tiny_config

FUSED = self_attention.fused


def wrong_gradient(query, key, value):
    return FUSED(query, key, 2 * value - jax.lax.stop_gradient(value))


def refusing(*_):
    raise NotImplementedError("Unsupported sequence length")


@pytest.mark.parametrize(
    ("kernel", "seconds", "is_kept"),
    [(FUSED, 1, True), (FUSED, 3, False), (wrong_gradient, 1, False), (refusing, 1, False)],
    ids=["sound", "slow", "wrong gradient", "refusing"],
)
def test_the_verdict(monkeypatch, kernel, seconds, is_kept):
    times = iter([[2], [seconds]])
    monkeypatch.setattr(attention_trial.timeit, "repeat", lambda *_, **__: next(times))
    monkeypatch.setattr(self_attention, "fused", kernel)
    plan = make_plan(tiny_config("precision=bfloat16", spec=TINY_VIT))
    found = attention_trial.prefers_fused(plan.setup, plan.initial_params(), plan.dataset.train)
    assert found is is_kept


def test_it_is_tried_only_for_a_vit_in_bfloat16_on_a_gpu():
    def is_possible(*overrides, spec=TINY_VIT, platform="gpu"):
        setup = make_plan(tiny_config("precision=bfloat16", *overrides, spec=spec)).setup
        with hardware.assuming(platform):
            return attention_trial.is_possible(setup)

    assert is_possible()
    assert not (is_possible("precision=float32") or is_possible("fused_attention=false"))
    assert not (is_possible(spec=TINY) or is_possible(platform="tpu"))


@pytest.mark.slow
def test_a_resumed_run_keeps_the_choice(tmp_path, monkeypatch):
    verdicts, traced = [True], []
    monkeypatch.setattr(attention_trial, "is_possible", lambda setup: True)
    monkeypatch.setattr(attention_trial, "prefers_fused", lambda *_: verdicts.pop())
    monkeypatch.setattr(self_attention, "fused", lambda *qkv: traced.append(1) or FUSED(*qkv))
    config = tiny_config("method=seq_ft", "checkpoint_seconds=0", spec=TINY_VIT)
    with dying_after_save(0, 1):
        experiment.run(config, tmp_path)
    traced.clear()
    assert experiment.run(config, tmp_path)["fused_attention"] and traced
