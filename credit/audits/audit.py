"""`credit.audit`: is an estimator's credit right, and how many samples does it save?"""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from credit.audits.cache import AuditCache
from credit.audits.gradient_audit import GradientAudit
from credit.audits.results import Audit
from credit.audits.sample_efficiency import Entries, SampleEfficiency, gain
from credit.audits.settings import CONTROLS, Sizes, make_entries, make_plans
from credit.core.credit import Credit
from credit.core.errors import require, unknown
from credit.core.settings import pop_fields
from credit.distributed import require_single_process
from credit.training.config_file import given_settings
from credit.training.plan import Plan


def audit(
    estimators: Any,
    task: Any = None,
    *,
    train: Any = False,
    runs: str | os.PathLike[str] | None = None,
    add_to: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Audit:
    """Measure estimators against the true credit, beside GRPO, the oracle, a random mask and a reward-blind control.

    Args:
        estimators: one, a list, or a dict that names them. In a dict, one may be settings such as
            {"estimator": "rto", "dpo": FOLDER}.
        task: a preset, a task or a YAML file. By default "chain", or none if `data` is given.
        train: also find how many responses each needs to reach `target`. It may list the names to train.
        runs: a new folder in which to keep those runs.
        add_to: a CSV file of audits. Rows of built-in estimators that it holds for these settings are not made again,
            and new ones are added as they are made.
        settings: `batches` and `samples`; with `train`, `target`, `max_responses`, `rates`, `tune_seeds`, `seeds`,
            `workers` and `threads`; and those of `credit.train`.
    """
    require_single_process("credit audit")
    sizes = Sizes(**pop_fields(settings, Sizes))
    efficiency_settings = pop_fields(settings, SampleEfficiency)
    require(
        train or not efficiency_settings,
        f"{', '.join(efficiency_settings)} would change nothing without training. Add --train, train=True.",
    )
    require("estimator" not in settings, "Give the estimators first, and not as the setting estimator.")
    efficiency = SampleEfficiency(**efficiency_settings)
    entries = make_entries(estimators, _base_settings(task, settings), sizes.samples)
    plans = make_plans(entries)
    to_train = _entries_to_train(train, entries)
    if to_train:
        efficiency.check(to_train)
        runs_exist = runs is not None and Path(runs).expanduser().exists()
        require(not runs_exist, f"{runs} already exists. Name a new folder for the runs.")

    cache = AuditCache(add_to, plans, sizes)
    credits = _audit_gradients(plans, sizes.batches, cache)
    _measure_sample_efficiency(efficiency, to_train, runs, cache)
    return Audit([cache.rows[name] for name in plans], credits)


def _base_settings(task: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(task, str | os.PathLike):
        return given_settings(task, settings)
    default_task = "custom" if "data" in settings else "chain"
    return {"task": task or default_task, **settings}


def _entries_to_train(train: Any, entries: Entries) -> Entries:
    """None, all, or the controls and those that `train` names."""
    if not train:
        return {}
    if train is True:
        return entries
    names = [*CONTROLS, *train]
    for name in names:
        if name not in entries:
            raise unknown("estimator to train:", name, entries)
    return {name: entries[name] for name in names}


def _audit_gradients(plans: Mapping[str, Plan], batches: int, cache: AuditCache) -> dict[str, Credit]:
    """Add the rows that `cache` lacks. Returns, for each estimator that was run, its credit of the first batch."""
    missing = [name for name in plans if name not in cache.rows]
    if not missing:
        return {}
    gradient_audit = GradientAudit(plans["grpo"], batches, plans["oracle"].chain)
    # The other rows are measured against these two, so they are run again even if the file has them.
    references = {name: gradient_audit.read(plans[name], name) for name in ("grpo", "oracle")}

    credits = {}
    for name in dict.fromkeys([*references, *missing]):
        measurement = references[name] if name in references else gradient_audit.read(plans[name], name)
        has_own_batches = bool(measurement.truths)  # which cannot be drawn beside the others
        if not has_own_batches:
            credits[name] = measurement.credits[0]
        if name in missing:
            cache.add(name, gradient_audit.score(measurement, references["grpo"], references["oracle"]))
    return credits


def _measure_sample_efficiency(
    efficiency: SampleEfficiency, entries: Entries, runs: str | os.PathLike[str] | None, cache: AuditCache
) -> None:
    """Train the entries that `cache` has not trained under these settings, and add the results to their rows."""
    untrained = {name: entry for name, entry in entries.items() if cache.rows[name].get("training") != str(efficiency)}
    if not untrained:
        return
    with tempfile.TemporaryDirectory() as scratch:
        results = efficiency.run(untrained, Path(runs or scratch).expanduser())
    grpo = results.get("grpo", cache.rows["grpo"])
    for name, columns in results.items():
        if "by_seed" in columns and grpo.get("by_seed"):  # an estimator that never reached the target has none
            columns = columns | gain(columns["by_seed"], grpo["by_seed"])
        cache.add(name, columns)
