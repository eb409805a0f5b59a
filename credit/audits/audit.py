"""`credit.audit`: is an estimator's credit right, and what does it buy?"""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from credit.audits.gradient_audit import GradientAudit
from credit.audits.results import FORMAT_VERSION, Audit, Row, read_rows, write_rows
from credit.audits.sample_efficiency import TRAINED, SampleEfficiency, gain
from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.errors import CreditError, require, unknown
from credit.core.recipes import with_own_objective
from credit.core.settings import coerce_fields
from credit.distributed import require_single_process
from credit.training.build import check_roles
from credit.training.config_file import given_settings
from credit.training.plan import Plan, make_plan
from credit.views.comparison import named

CONTROLS = ("grpo", "oracle", "random_mask", "reward_blind")
_RACE_KEYS = [field.name for field in dataclasses.fields(SampleEfficiency)]
# What an entry may set for itself. Any other setting would change the true gradient.
_OWN_KEYS = (
    *("estimator", "recipe", "objective", "dpo", "dpo_reference", "critic_lr", "value_clip"),
    *("reward", "branching", "branch_tokens"),
)
_DESCRIBED_APART = ("task", "progress", "estimator")


@dataclasses.dataclass(frozen=True)
class Sizes:
    batches: int = 48
    samples: int = 256

    def __post_init__(self) -> None:
        coerce_fields(self, "Bad setting")
        require(self.batches >= 3 and self.samples >= 2, "Bad setting: batches must be at least 3, and samples 2.")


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
    sizes = Sizes(**{key: settings.pop(key) for key in ("batches", "samples") if key in settings})
    racing = {key: settings.pop(key) for key in _RACE_KEYS if key in settings}
    require(train or not racing, f"{', '.join(racing)} would change nothing without training. Add --train, train=True.")
    require("estimator" not in settings, "Give the estimators first, and not as the setting estimator.")
    race, base = SampleEfficiency(**racing), _base_settings(task, settings)
    entries = _entries(estimators, base, sizes.samples)
    plans = {name: _plan(name, entry) for name, entry in entries.items()}
    for name, plan in plans.items():
        own, common = plan.config, plans["grpo"].config
        require(
            own.temperature == common.temperature,
            f"Cannot audit {name}: its recipe samples at temperature {own.temperature}, which is another policy than "
            "the one audited. Set temperature= for all, or give its chain alone.",
        )
    trained = [] if not train else list(dict.fromkeys([*CONTROLS, *(entries if train is True else train)]))
    for name in set(trained) - entries.keys():
        raise unknown("estimator to train:", name, entries)
    if train:
        race.check({name: entries[name] for name in trained})
        taken = runs is not None and Path(runs).expanduser().exists()
        require(not taken, f"{runs} already exists. Name a new folder for the runs.")

    ledger = _AuditCache(add_to, plans, sizes)
    # The other rows are measured against these two, so they are read again even if the file has them.
    unscreened, credits = [name for name in plans if name not in ledger.rows], dict[str, Credit]()
    if unscreened:
        screen = GradientAudit(plans["grpo"], sizes.batches, plans["oracle"].chain)
        grpo, oracle = (screen.read(plans[name], name) for name in ("grpo", "oracle"))
        for name in dict.fromkeys(["grpo", "oracle", *unscreened]):
            reading = {"grpo": grpo, "oracle": oracle}.get(name) or screen.read(plans[name], name)
            credits |= {} if reading.truths else {name: reading.credits[0]}
            if name in unscreened:
                ledger.add(name, screen.score(reading, grpo, oracle))
    if untrained := [name for name in trained if ledger.rows[name].get("training") != str(race)]:
        with tempfile.TemporaryDirectory() as scratch:
            results = race.run({name: entries[name] for name in untrained}, Path(runs or scratch).expanduser())
        theirs = (results.get("grpo") or ledger.rows["grpo"]).get("by_seed")
        for name, row in results.items():
            ledger.add(name, row | (gain(row["by_seed"], theirs) if theirs and "by_seed" in row else {}))
    return Audit([ledger.rows[name] for name in plans], credits)


def _base_settings(task: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(task, str | os.PathLike):
        return given_settings(task, settings)
    return {"task": task or ("custom" if "data" in settings else "chain"), **settings}


def _entries(estimators: Any, base: Mapping[str, Any], samples: int) -> dict[str, dict[str, Any]]:
    """Each row's settings, the controls first."""
    controls = dict(zip(CONTROLS, ("grpo", f"oracle(samples={samples})", *CONTROLS[2:]), strict=True))
    given = named(estimators if isinstance(estimators, Mapping | list | tuple) else [estimators])
    entries = {}
    for name, each in (controls | {name: each for name, each in given.items() if name not in controls}).items():
        is_recipe = isinstance(each, str) and with_own_objective(each) == [each]
        own = dict(each) if isinstance(each, Mapping) else {"recipe" if is_recipe else "estimator": each}
        for key in own.keys() - set(_OWN_KEYS):
            raise unknown(f"setting for {name} alone:", key, _OWN_KEYS)
        entry = {key: value for key, value in base.items() if key not in ("estimator", "recipe")} | own
        if not any(need.model == "dpo" for need in make_plan(None, entry).chain.needs):
            entry = {key: value for key, value in entry.items() if key in own or not key.startswith("dpo")}
        entries[name] = entry
    for name in given.keys() & controls.keys():
        same = not isinstance(given[name], Mapping) and Chain(given[name]) == Chain(name)
        require(same, f"{name} is the name of a control. Give yours another.")
    return entries


def _plan(name: str, entry: Mapping[str, Any]) -> Plan:
    try:
        plan = make_plan(None, entry)
        check_roles(plan)
    except CreditError as error:
        raise CreditError(f"Cannot audit {name}: {error}") from error
    return plan


class _AuditCache:
    """This audit's rows, and the file that they are kept in among others."""

    def __init__(self, path: str | os.PathLike[str] | None, plans: Mapping[str, Plan], sizes: Sizes) -> None:
        self._path = None if path is None else Path(path).expanduser()
        require(not self._path or self._path.suffix.lower() == ".csv", f"add_to must be a .csv file, not {path}.")
        plan = plans["grpo"]
        plain, own = make_plan(None, {"task": plan.task}).settings(), plan.settings()
        changed = [f"{k}={v}" for k, v in own.items() if v != plain.get(k) and k not in _DESCRIBED_APART]
        changed += [f"samples={sizes.samples}"] * (sizes.samples != Sizes.samples)
        self._audit = {"task": str(plan.task), "settings": ", ".join([f"batches={sizes.batches}", *changed])}
        self._chains = {name: _describe(each, plan) for name, each in plans.items()}
        stored = read_rows(self._path) if self._path and self._path.exists() else []
        self._stored = {(row["task"], row.get("settings"), row["estimator"]): row for row in stored}
        self.rows: dict[str, Row] = {}
        for name, each in plans.items():
            # A user's own code may have changed under the same name.
            parts = (*each.chain.stages, each.task, each.objective)
            ours = all(type(part).__module__.startswith("credit.") for part in parts) and "<" not in self._chains[name]
            row = self._stored.get(self._key(name), {})
            if ours and row.get("chain") == self._chains[name] and "<" not in self._audit["settings"]:
                self.rows[name] = row

    def add(self, name: str, columns: Row) -> None:
        """The screen's columns begin a row. Training's replace any earlier training's."""
        about = {"format_version": FORMAT_VERSION, **self._audit, "estimator": name, "chain": self._chains[name]}
        screened = {key: value for key, value in self.rows.get(name, {}).items() if not key.startswith(TRAINED)}
        self.rows[name] = self._stored[self._key(name)] = about | screened | columns
        if self._path:
            write_rows(list(self._stored.values()), self._path)

    def _key(self, name: str) -> tuple[str, str, str]:
        return self._audit["task"], self._audit["settings"], name


def _describe(plan: Plan, common: Plan) -> str:
    own, shared = plan.settings(), common.settings()
    changed = [f"{key}={value}" for key, value in own.items() if value != shared.get(key) and key != "estimator"]
    return "; ".join([str(plan.chain), *changed])
