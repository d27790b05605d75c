"""Runs a config in a workdir, from the start or from the last save."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import jax
from clu import parameter_overview
from ml_collections import ConfigDict
from tensorboardX import SummaryWriter

from clvit import files
from clvit import workdir as workdirs
from clvit.config.checks import check
from clvit.data import tasks as splits
from clvit.errors import UserError
from clvit.models import classifier
from clvit.plan import Plan, make_plan
from clvit.reports import results
from clvit.training import devices, gallery
from clvit.training.checkpoints import Checkpoints, Record
from clvit.training.engine import Engine
from clvit.training.loop import Loop
from clvit.training.phase import State

log = logging.getLogger(__name__)


def prepare(config: ConfigDict) -> None:
    """Fetches and prepares all that `config` needs, after which a run needs no network."""
    check(config)
    make_plan(config)


def run(config: ConfigDict, workdir: Path, advice: str = "") -> dict[str, Any]:
    """Trains, or goes on from the last save in `workdir`, and returns what `results.json` holds.

    `advice` is shown with the first estimate of the time left.
    """
    check(config)
    precision = devices.resolve_precision(config.precision)
    log.info("Running %s on %s in %s.", config.method, devices.describe(), precision)
    workdirs.refuse_other_config(workdir, config)
    if workdirs.is_finished(workdir):
        log.info("%s is finished, so nothing is trained.", workdir)
        return files.read_json(workdir / "results.json")

    plan = make_plan(config)
    # An accelerator rounds the inputs of a float32 product unless it is told not to.
    products = jax.default_matmul_precision("highest" if precision == "float32" else None)
    with workdirs.claim(workdir), products:
        workdirs.refuse_other_config(workdir, config)  # A run may have come and gone meanwhile.
        workdirs.describe_run(workdir, config, devices.describe(), precision)
        outcome = _train(plan, workdir, advice)
        files.write_json(workdir / "results.json", outcome)
    return outcome


def _train(plan: Plan, workdir: Path, advice: str) -> dict[str, Any]:
    config, evaluator, checkpoints = plan.setup.config, plan.setup.evaluator, Checkpoints(workdir)
    tasks = splits.cut(splits.cached(plan.dataset, config.data.cache_mb), plan.setup.task_sizes)
    record, state = _begin(plan, checkpoints, workdir)
    engine = Engine(
        config.seed, evaluator.transform, config.data.workers, config.data.token_cache_mb
    )
    with contextlib.closing(SummaryWriter(str(workdir.absolute() / "events"))) as writer:
        loop = Loop(
            tasks=tasks,
            stages=plan.stages(tasks),
            engine=engine,
            evaluator=evaluator,
            head=config.head,
            checkpoints=checkpoints,
            checkpoint_seconds=config.checkpoint_seconds,
            writer=writer,
            record=record,
        )
        state = loop.run(state, advice)
    gallery.write(workdir, state)
    return results.collect(config, tasks, record, state)


def _begin(plan: Plan, checkpoints: Checkpoints, workdir: Path) -> tuple[Record, State]:
    origin = plan.origin()
    if saved := checkpoints.restore():
        record, state = saved
        if changed := [name for name in origin if record.origin[name] != origin[name]]:
            raise UserError(
                f"The data or the weights have changed since {workdir} began: "
                f"{changed[0]} differs.\nRestore them, or choose a new --workdir."
            )
        record.resumes += 1
        log.info("Resuming %s after %d task(s).", workdir, record.task)
        return record, state
    params = classifier.initial_params(plan.setup.model, plan.setup.config.seed, plan.pretrained)
    log.info("The model has %s parameters.", f"{parameter_overview.count_parameters(params):,}")
    overview = parameter_overview.get_parameter_overview(params, include_stats=False)
    (workdir / "parameters.txt").write_text(f"{overview}\n", encoding="utf-8")
    for name in ("results.json", "report.html"):
        (workdir / name).unlink(missing_ok=True)
    return Record(origin=origin), {"params": params}
