"""Runs a config in a workdir, from the start or from the last save."""

import contextlib
import functools
import logging
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from clu import parameter_overview
from ml_collections import ConfigDict

from clvit.classifier import serialization
from clvit.classifier.image_table import ImageTable
from clvit.classifier.model import SavedModel
from clvit.config import loading
from clvit.config.checks import check, warn_of_unused_keys
from clvit.config.loading import as_json, method_name, values_of
from clvit.config.resuming import config_for_resume
from clvit.data import tasks as splits
from clvit.data.images import pixel_ranges
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.heads import own as own_heads
from clvit.models import networks
from clvit.runs import attention_trial, events, results
from clvit.runs.measures import gallery
from clvit.runs.plan import Plan, make_plan
from clvit.runs.scoring import Scorer
from clvit.storage import files, migrations, provenance, store
from clvit.storage import workdir as workdirs
from clvit.training import devices
from clvit.training.checkpoints import Checkpoints, Record
from clvit.training.loop import Loop
from clvit.training.phase import State, Update, stage_names
from clvit.training.profiling import Profiler

log = logging.getLogger(__name__)


def prepare(config: ConfigDict) -> None:
    """Fetches and prepares all that `config` needs, after which a run needs no network."""
    check(config)
    make_plan(config)


def run(
    config: ConfigDict, workdir: Path, advice: str = "", typed: Collection[str] = ()
) -> dict[str, Any]:
    """Trains, or goes on from the last save in `workdir`, and returns what `results.json` holds.

    `advice` is shown with the first estimate of the time left. `typed` has the keys that the
    command line set.
    """
    check(config)
    asked, config = config, config_for_resume(workdir, config, typed)
    precision = networks.resolve_precision(config.precision)
    log.info("Running %s on %s in %s.", method_name(config), devices.describe(), precision)
    warn_of_unused_keys(asked, typed)
    if outcome := _whole_results(workdir):
        _check_finished(config, workdir, outcome)
        return outcome
    plan = make_plan(config)
    with _claimed(workdir), devices.computing(precision, config.micro_batches):
        # Another run may have come and gone before the claim. Then no key may differ from its.
        config_for_resume(workdir, config, typed=values_of(config))
        return _train(plan, workdir, advice)


def _whole_results(workdir: Path) -> dict[str, Any] | None:
    """Returns a finished run's results. If they or its model are damaged, it has to end again."""
    if not workdirs.is_finished(workdir):
        return None
    with contextlib.suppress(store.Damaged, ValueError):
        kept = store.Store(workdir)
        kept.arrays(kept.record() or {})
        return files.read_json(workdir / "results.json")
    return None


def _check_finished(config: ConfigDict, workdir: Path, outcome: dict[str, Any]) -> None:
    try:
        origin = make_plan(config).origin()
    except UserError:
        # The results stand even if the data is gone, but not if the command names other data.
        config_for_resume(workdir, config, may_move=False)
        log.warning("The data or the weights could not be opened, so they were not compared.")
    else:
        _refuse_changes(workdir, outcome, origin)
    log.info("%s is finished, so nothing is trained.", workdir)
    _note_other_code(outcome["code_sha256"])


@contextlib.contextmanager
def _claimed(workdir: Path) -> Iterator[None]:
    """The first host claims the workdir. If it is refused, no other is left waiting for it."""
    with contextlib.ExitStack() as held:
        refusal = None
        try:
            if devices.is_first_host():
                held.enter_context(workdirs.claim(workdir))
        except UserError as error:
            refusal = error
        if devices.from_all_hosts(np.array([refusal is not None])).any():
            raise refusal or UserError(f"The first host cannot use {workdir}. Its log says why.")
        yield


def _train(plan: Plan, workdir: Path, advice: str) -> dict[str, Any]:
    checkpoints = Checkpoints(workdir)
    record, state = _begin(plan, checkpoints, workdir)
    if attention_trial.is_possible(plan.setup):
        if not record.resumes:
            trial = plan.setup, state["params"], plan.dataset.train
            record.fused_attention = attention_trial.prefers_fused(*trial)
        plan = plan.with_fused_attention() if record.fused_attention else plan
    setup, config = plan.setup, plan.setup.config
    if devices.is_first_host():
        precision = networks.resolve_precision(config.precision)
        workdirs.describe_run(workdir, as_json(config), devices.describe(), precision)
    tasks = splits.cut(splits.cached(plan.dataset, config.data.cache_mb), setup.task_sizes)
    with _metrics(workdir, config) as metrics:
        evaluate = functools.partial(_evaluate, Scorer(setup), tasks, record, metrics)
        stages = {
            index: [*own, Update("evaluate", functools.partial(evaluate, index))]
            for index, own in enumerate(plan.stages(tasks))
        }
        if record.task in stages:
            record.stage = migrations.stage(record.stage, stage_names(stages[record.task]))
        seconds, steps = config.checkpoint_seconds, config.measure.profile_steps
        profiler = Profiler(workdir / "profile", steps) if steps else None
        loop = Loop(
            stages, setup.engine(), checkpoints, seconds, record, metrics.of_steps, profiler
        )
        state = loop.run(state, advice)
    outcome = results.collect(plan.learner, tasks, record, state)
    learned = serialization.images_entry(ImageTable.of(plan.dataset.train), workdir)
    described = serialization.to_json(_model_of(plan))
    if own_heads.is_head_class(config.head):
        state = own_heads.with_linear_copy(setup.heads[0], state)
    checkpoints.save(record, state | {"learned": learned}, model=described)
    checkpoints.wait()
    if devices.is_first_host():
        with files.writing_to(workdir):
            gallery.write(workdir, state, plan.learner.for_report(state))
            files.write_json(workdir / "results.json", outcome)
    return outcome


def _model_of(plan: Plan) -> SavedModel:
    """Returns the description that makes a finished run's last checkpoint a model."""
    setup, config = plan.setup, loading.as_stored(plan.setup.config)
    if config.pixels.range == pixel_ranges.AUTO:  # It must go on reading images as the run did.
        config.pixels.range = pixel_ranges.BY_TYPE
    temperature = 1.0 if setup.heads[0].can("solve") else config.train.temperature
    names, sizes = [*plan.dataset.class_names], [*setup.task_sizes]
    model = SavedModel(config, networks.describe(setup.model), [*names], sizes, temperature)
    return model.with_change("run", "running its config")


def _begin(plan: Plan, checkpoints: Checkpoints, workdir: Path) -> tuple[Record, State]:
    origin, restored = plan.origin(), checkpoints.restore()
    record = restored[0] if restored else Record(origin=origin)
    stage = zlib.crc32(str(record.stage).encode()) >> 1
    positions = devices.from_all_hosts(np.array([[record.task, stage, record.step]]))
    if (positions != positions[0]).any():
        raise UserError(
            f"The hosts find different saves in {workdir}. Use a folder that all share."
        )
    if restored:
        _refuse_changes(workdir, record.origin, origin)
        model = checkpoints.restored_model
        if model and (last := model["history"][-1])["operation"] != "run":
            raise UserError(
                f"{workdir} has become another model by {last['description']}, so its run cannot "
                "end again. Choose a new --workdir."
            )
        restored[1].pop("learned", None)  # A stop after the last save leaves it behind.
        log.info("Resuming %s after %d task(s).", workdir, record.task)
        _note_other_code(record.code_sha256)
        record.resumes += 1
    record.code_sha256 = provenance.code_sha256()
    return record, restored[1] if restored else _fresh_state(plan, workdir)


def _fresh_state(plan: Plan, workdir: Path) -> State:
    params = plan.initial_params()
    log.info("The model has %s parameters.", f"{parameter_overview.count_parameters(params):,}")
    if devices.is_first_host():
        overview = parameter_overview.get_parameter_overview(params, include_stats=False)
        with files.writing_to(workdir):
            files.write_bytes(workdir / "parameters.txt", f"{overview}\n".encode())
            for name in ("results.json", "report.html"):
                (workdir / name).unlink(missing_ok=True)
    return {"params": params}


def _refuse_changes(workdir: Path, recorded: dict[str, Any], found: dict[str, Any]) -> None:
    if changed := [name for name in found if recorded[name] != found[name]]:
        raise UserError(
            f"The data or the weights have changed since {workdir} began: {changed[0]} differs.\n"
            "Restore them, or choose a new --workdir."
        )


def _note_other_code(code_sha256: str) -> None:
    if code_sha256 != provenance.code_sha256():
        log.warning("The code that made this run differs from the code that is running now.")


@contextlib.contextmanager
def _metrics(workdir: Path, config: ConfigDict) -> Iterator[events.Metrics]:
    if not devices.is_first_host():
        yield events.Metrics()
        return
    with events.writing(workdir / "events") as log_scalar:
        metrics = events.Metrics(log_scalar)
        if config.logger:
            metrics.callback = config.logger(as_json(config))
            if not callable(metrics.callback):
                raise UserError(
                    "config.logger must return the function that takes the metrics, but it "
                    f"returned {metrics.callback!r}."
                )
        yield metrics


def _evaluate(
    scorer: Scorer,
    tasks: Sequence[Task],
    record: Record,
    metrics: events.Metrics,
    index: int,
    state: State,
) -> State:
    seen = tasks[: index + 1]
    scores = scorer.score(state, seen)
    if scorer.setup.config.measure.refit:
        scores[results.REFITTED] = scorer.score_refitted(state, seen)
    own = scores[scorer.setup.heads[0].name]
    kept = {
        name: {"correct": score.correct, "top5": score.top5, "within_task": score.within_task}
        for name, score in scores.items()
    }
    record.scores, record.confusion = [*record.scores[:index], kept], own.confusion
    accuracy = 100 * sum(own.correct) / sum(len(task.test) for task in seen)
    metrics.of_task({"evaluation/accuracy": accuracy}, len(seen))
    classes = seen[-1].classes.stop
    log.info("After task %d/%d: %.1f%% on %d classes.", len(seen), len(tasks), accuracy, classes)
    return state
