"""The run folder: config, logs, rollouts, the checkpoint and the final model. See docs/formats.md."""

import copy
import json
import math
import os
import platform
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require, wrap_errors
from credit.core.files import LOCK, atomic, lock_dir, remove
from credit.interop.export import with_credit
from credit.models.loading import quietly
from credit.policy import Policy
from credit.training.config_file import FORMAT_VERSION, read_settings
from credit.version import __version__

CONFIG = "config.yaml"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
EVALUATIONS = "eval.jsonl"
REPORT = "report.html"  # written last, so it also marks a run as finished
# These change how long or where a run goes on, or what it records, but not what it learns.
RESUMABLE_CHANGES = {
    "steps",
    "device",
    "micro_batch_tokens",
    "sample_batch",
    "gradient_checkpointing",
    "disable",
    "eval_every",
    "save_every",
    "rollouts_every",
    "progress",
    "log_with",
}


class Checkpoint(NamedTuple):
    step: int
    state: dict[str, Tensor]


def locate_run(source: Any, out: str | os.PathLike[str] | None, resume: bool, settings: Mapping[str, Any]) -> Any:
    """Where the settings come from: `source`, or the run's own config if it is resumed without them."""
    require(out is not None or not resume, "Say which run to resume, with --out DIR.")
    if resume and source is None and settings.keys() <= {*RESUMABLE_CHANGES, "trials"}:
        return Path(str(out)).expanduser() / CONFIG
    return source


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @contextmanager
    def claim(
        cls,
        out: str | os.PathLike[str] | None,
        name: str,
        settings: Mapping[str, Any],
        *,
        resume: bool,
        free: Collection[str] = RESUMABLE_CHANGES,
    ) -> Iterator["RunFolder"]:
        """Hold `out`, or a new runs/NAME-N, for one run. Of its settings, resuming may change only the `free` ones.

        If a new run fails before it has done anything, nothing is left to block a retry.
        """
        folder = cls(_unused_path(name) if out is None else Path(out).expanduser())
        existed = folder.path.exists()
        folder.require_usable(settings, resume, free)
        is_new_run = False
        try:
            with lock_dir(folder.path, "run"):
                folder.require_usable(settings, resume, free)  # another run may have come and gone meanwhile
                is_new_run = not (folder.path / CONFIG).exists()
                try:
                    yield folder
                except BaseException:
                    if is_new_run:
                        folder._clear_unless_started()
                    raise
        finally:
            with suppress(OSError):
                if is_new_run and not (folder.path / CONFIG).exists():
                    remove(folder.path / LOCK)
                    if not existed:
                        folder.path.rmdir()

    def _clear_unless_started(self) -> None:
        """A run has started once it has logged a step; a search, once a trial has its own folder."""
        if self.read_log(METRICS) or any(self.path.glob(f"*/{CONFIG}")):
            return
        for entry in (CONFIG, CHECKPOINT, METRICS, EVALUATIONS, "rollouts", "tensorboard", "wandb"):
            remove(self.path / entry)

    def begin(self, settings: Mapping[str, Any], about: Mapping[str, Any], step: int) -> None:
        """Record the config, and forget whatever a killed run wrote after its checkpoint at `step`."""
        remove(self.path / REPORT)
        document = {"format_version": FORMAT_VERSION, **settings, "about": {**about, "versions": _versions()}}
        self.write(CONFIG, yaml.safe_dump(document, sort_keys=False, allow_unicode=True))
        for name in (METRICS, EVALUATIONS):
            if (self.path / name).exists():
                self.rewrite_log(name, [row for row in self.read_log(name) if row["step"] <= step])
        for saved_step in self.saved_steps():
            if saved_step > step:
                self.rollouts_file(saved_step).unlink()

    def processes(self) -> int | None:
        """How many the run had when it last began, if it has begun."""
        if not (self.path / CONFIG).exists():
            return None
        return yaml.safe_load((self.path / CONFIG).read_text(encoding="utf-8")).get("about", {}).get("processes", 1)

    def log(self, name: str, row: Mapping[str, float]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}) + "\n")

    def rewrite_log(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def read_log(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        remedy = "Remove the line that is not as the trainer wrote it."
        with wrap_errors(f"{path} is damaged", remedy):
            text = path.read_text(encoding="utf-8") if path.exists() else ""
            rows = [json.loads(line) for line in text.split("\n")[:-1]]  # a kill may have cut the last line short
            if name in (METRICS, EVALUATIONS):
                for line, row in enumerate(rows, 1):
                    require(_is_metrics_row(row), f"{path} is damaged at line {line}. {remedy}")
        return rows

    def save_rollouts(self, step: int, credit: Credit) -> None:
        with_credit(credit).save(self.rollouts_file(step))

    def rollouts_file(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step:06d}.parquet"

    def saved_steps(self) -> list[int]:
        return sorted(
            int(file.stem.removeprefix("step-")) for file in self.path.glob("rollouts/step-[0-9]*[0-9].parquet")
        )

    def save_checkpoint(self, step: int, state: Mapping[str, Tensor], fingerprint: str) -> None:
        metadata = {"format_version": str(FORMAT_VERSION), "step": str(step), "fingerprint": fingerprint}
        with (
            wrap_errors(
                "Cannot write the checkpoint", "Any earlier one is intact: make room, and continue with --resume."
            ),
            atomic(self.path / CHECKPOINT) as draft,
        ):
            save_file({name: tensor.contiguous() for name, tensor in state.items()}, draft, metadata)

    def load_checkpoint(self, fingerprint: str) -> Checkpoint:
        """The step reached and the state there: 0 and nothing if there is no checkpoint."""
        path = self.path / CHECKPOINT
        if not path.exists():
            return Checkpoint(step=0, state={})
        with wrap_errors(f"Cannot read {path}", "Remove it to start the run again."), safe_open(path, "pt") as file:
            metadata = file.metadata()
            require(int(metadata["format_version"]) <= FORMAT_VERSION, f"Upgrade token-credit to read {path}.")
            require(
                metadata["fingerprint"] == fingerprint,
                f"The prompts or the starting weights are not those that {self.path} began with. Resume with the same "
                "data and a freshly loaded model: one that has been trained is not the run's reference.",
            )
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return Checkpoint(int(metadata["step"]), state)

    def save_adapter(self, policy: Policy) -> None:
        if hasattr(policy.model, "peft_config"):
            with self._replacing("adapter") as draft:
                policy.model.save_pretrained(draft, save_embedding_layers=False)

    def save_model(self, policy: Policy) -> None:
        """`model/` loads with `from_pretrained` alone."""
        model = policy.model
        if hasattr(model, "peft_config"):  # the user's own adapters, which their object keeps unmerged
            model = copy.deepcopy(model).merge_and_unload()
        with self._replacing("model") as draft, quietly(self.path):
            # Transformers refuses to save generation settings that contradict each other, though it loads them.
            generation = model.generation_config
            try:
                generation.validate(strict=True)
            except ValueError:
                model.generation_config = type(generation)(eos_token_id=generation.eos_token_id)
            model.save_pretrained(draft)
            model.generation_config = generation
            if policy.tokenizer is not None:
                policy.tokenizer.save_pretrained(draft)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        remedy = "The checkpoint is intact: make room, and finish with --resume."
        with wrap_errors(f"Cannot write {self.path / name}", remedy), atomic(self.path / name) as draft:
            yield draft
            remove(self.path / name)  # left by the shorter run that this one extends

    def write(self, name: str, text: str) -> None:
        with atomic(self.path / name) as draft:
            draft.write_text(text, encoding="utf-8")

    def require_usable(self, settings: Mapping[str, Any], resume: bool, free: Collection[str]) -> None:
        path = self.path
        require(not path.is_file(), f"{path} is a file. Name a folder for the run.")
        if not (path / CONFIG).exists():
            others = [entry for entry in path.glob("*") if entry.name not in (LOCK, f".{CONFIG}.partial")]
            require(not others, f"{path} already exists and holds other files. Choose a new or an empty folder.")
            return
        require(resume, f"{path} already exists and holds a run. Choose another folder, or resume it: --resume.")
        stored = read_settings(path / CONFIG)
        # A key that the stored run lacks was added by a later release, with a default that changes nothing.
        changed = [key for key in stored if key not in free and stored[key] != settings.get(key)]
        differences = ", ".join(f"{key} was {stored[key]!r} and is now {settings.get(key)!r}" for key in changed)
        require(not changed, f"Cannot resume {path}: {differences}. Keep the settings, or choose another folder.")


def _unused_path(name: str) -> Path:
    paths = (Path("runs", f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def _is_metrics_row(row: Mapping[str, Any]) -> bool:
    for value in row.values():
        if value is None:
            continue
        in_range = math.isfinite(value) if isinstance(value, float) else abs(value) < 2**63
        if not in_range:
            return False
    return type(row.get("step")) is int


def _versions() -> dict[str, str]:
    versions = {"token-credit": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "triton", "peft", "datasets", "numpy"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
