"""`credit.audit`: is an estimator's credit right, and how many samples does it save?"""

import dataclasses
import math
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from credit.audits.benchmark import open_benchmark
from credit.audits.benchmark_audit import benchmark_of_task, benchmark_settings, benchmark_sizes, benchmark_truth
from credit.audits.cache import AuditCache
from credit.audits.cost import benchmark_cost, estimators_cost, ground_truth_cost, own_groups_cost, training_cost
from credit.audits.gradient_audit import GradientAudit
from credit.audits.ground_truth import GroundTruth, batch_part, find_ground_truth
from credit.audits.results import Audit
from credit.audits.sample_efficiency import Entries, SampleEfficiency
from credit.audits.settings import CONTROLS, Sizes, base_settings, make_entries, make_plans
from credit.audits.store import TruthStore
from credit.core.credit import Credit
from credit.core.errors import require, unknown
from credit.core.settings import pop_fields
from credit.distributed import require_single_process
from credit.inputs.data import load_examples
from credit.planning.plan import Plan
from credit.sweeps.gains import gain, gain_per_flop


def audit(
    estimators: Any,
    task: Any = None,
    *,
    benchmark: str | os.PathLike[str] | None = None,
    train: Any = False,
    runs: str | os.PathLike[str] | None = None,
    add_to: str | os.PathLike[str] | None = None,
    store: bool | str | os.PathLike[str] = True,
    dry_run: bool = False,
    **settings: Any,
) -> Audit:
    """Measure estimators against the true credit, beside GRPO, the oracle and three controls.

    Args:
        estimators: one, a list, or a dict that names them. In a dict, one may be settings such as
            {"estimator": "rto", "dpo": FOLDER}.
        task: a preset, a task or a YAML file. By default "chain", or none if `data` is given.
        benchmark: the name of a built-in benchmark, or a file from `make_benchmark`, in place of a task.
        train: also find how many responses each needs to reach `target`. It may list the names to train.
        runs: a new folder in which to keep those runs.
        add_to: a CSV file of audits. Rows of built-in estimators that it holds for these settings are not made again,
            and new ones are added as they are made.
        store: where the ground truth is kept for later audits: a folder, True for the user's cache, or False.
        dry_run: only find the cost, which is then in the result's `notes`.
        settings: `batches`, `samples`, `positions`, `oracle_method` and `budget`; with `train`, `target`,
            `max_responses`, `rates`, `tune_seeds`, `seeds`, `workers` and `threads`; and those of `credit.train`.
    """
    require_single_process("credit audit")
    given_sizes = pop_fields(settings, Sizes)
    sizes = Sizes(**given_sizes)
    efficiency_settings = pop_fields(settings, SampleEfficiency)
    require(
        train or not efficiency_settings,
        f"{', '.join(efficiency_settings)} would change nothing without training. Add --train, train=True.",
    )
    require("estimator" not in settings, "Give the estimators first, and not as the setting estimator.")
    efficiency = SampleEfficiency(**efficiency_settings)
    if benchmark is None:
        base = base_settings(task, settings)
        stored = benchmark_of_task(base, given_sizes)
    else:
        require(task is None, "A benchmark has its own task. Give benchmark or task, not both.")
        require(not train, "A benchmark holds no training data. To train, give its task in place of it.")
        stored = open_benchmark(benchmark)
        base = benchmark_settings(stored, settings)
    if stored:
        sizes = benchmark_sizes(stored, base, given_sizes)
    entries = make_entries(estimators, base, sizes)
    plans = make_plans(entries)
    to_train = _entries_to_train(train, entries)
    if to_train:
        efficiency.check(to_train)
        runs_exist = runs is not None and Path(runs).expanduser().exists()
        require(not runs_exist, f"{runs} already exists. Name a new folder for the runs.")

    grpo = plans["grpo"]
    truth_store = TruthStore(False if stored else store, grpo, sizes, *load_examples(grpo))
    cache = AuditCache(add_to, plans, sizes, benchmark=stored)
    missing = [name for name in plans if cache.lacks(name)]

    needs_truth = bool(missing) or cache.needs_responses
    cost = []
    if needs_truth:
        cost += benchmark_cost(stored, grpo, sizes.batches) if stored else ground_truth_cost(grpo, sizes, truth_store)
        cost += estimators_cost(missing, with_gradients=not stored)
        cost += own_groups_cost({name: plans[name] for name in missing}, grpo)
    cost += training_cost(efficiency, _untrained(efficiency, to_train, cache))
    if dry_run:
        return Audit([], {}, notes=cost or [f"Nothing is left to do: {add_to} has every row."])
    if cost and grpo.config.progress:
        print(*cost, sep="\n", file=sys.stderr)

    credits: dict[str, Credit] = {}
    notes = []
    if needs_truth and stored:
        credits = _audit_gradients(plans, benchmark_truth(stored, grpo, sizes.batches), cache)
    elif needs_truth:
        truth = find_ground_truth(grpo, sizes, truth_store)
        if len(truth.truths) < sizes.batches:
            notes.append(f"The budget covered {len(truth.truths)} of {sizes.batches} batches.")
            notes[-1] += " The same command again goes on from there." if truth_store.has(batch_part(0)) else ""
        cache = AuditCache(add_to, plans, dataclasses.replace(sizes, batches=len(truth.truths)), truth.digest())
        credits = _audit_gradients(plans, truth, cache)
    _measure_sample_efficiency(efficiency, to_train, runs, cache)
    rows = [cache.rows[name] for name in plans]
    is_undecided = any("inconclusive" in (row.get("within_verdict"), row.get("verdict")) for row in rows)
    if stored and is_undecided and sizes.batches == benchmark_sizes(stored, base, {}).batches:
        notes.append(
            f"These {sizes.batches} batches are all that the benchmark has. Where more are needed, try another "
            "benchmark, or make a larger one with `credit benchmark`."
        )
    return Audit(rows, credits, notes=notes)


def _entries_to_train(train: Any, entries: Entries) -> Entries:
    """Return the entries to train: none, all, or the controls and those that `train` names."""
    if not train:
        return {}
    if train is True:
        return entries
    names = [*CONTROLS, *train]
    for name in names:
        if name not in entries:
            raise unknown("estimator to train:", name, entries)
    return {name: entries[name] for name in names}


def _audit_gradients(plans: Mapping[str, Plan], truth: GroundTruth, cache: AuditCache) -> dict[str, Credit]:
    """Add the rows that `cache` lacks. Returns, for each estimator that was run, its credit of the first batch."""
    gradient_audit = GradientAudit(plans["grpo"], truth)
    credits = {"grpo": truth.references["grpo"].credits[0], "oracle": truth.truths[0]}
    for name, plan in plans.items():
        if not cache.lacks(name):
            continue
        measurement = truth.references[name] if name in truth.references else gradient_audit.read(plan, name)
        has_own_batches = bool(measurement.truths)  # which cannot be drawn beside the others
        if not has_own_batches:
            credits.setdefault(name, measurement.credits[0])
        cache.add(name, gradient_audit.score(measurement, plan))
    return credits


def _untrained(efficiency: SampleEfficiency, entries: Entries, cache: AuditCache) -> Entries:
    """Return the entries that `cache` has not trained under these settings."""
    trained = [name for name, row in cache.rows.items() if row.get("training") == str(efficiency)]
    return {name: entry for name, entry in entries.items() if name not in trained}


def _measure_sample_efficiency(
    efficiency: SampleEfficiency, entries: Entries, runs: str | os.PathLike[str] | None, cache: AuditCache
) -> None:
    """Train, and add the results to the rows."""
    untrained = _untrained(efficiency, entries, cache)
    if not untrained:
        return
    with tempfile.TemporaryDirectory() as scratch:
        results = efficiency.run(untrained, Path(runs or scratch).expanduser())
    grpo = results.get("grpo", cache.rows["grpo"])
    for name, columns in results.items():
        if "by_seed" in columns and grpo.get("by_seed"):  # an estimator that never reached the target has none
            responses, grpo_responses = (np.array(row["by_seed"].split(), dtype=float) for row in (columns, grpo))
            columns = columns | gain(responses, grpo_responses)
            columns |= gain_per_flop(columns, columns["training_flops"], grpo.get("training_flops", math.nan))
        cache.add(name, columns)
