"""`TruthStore`: keeps an audit's rollouts, ground truth and true gradient, under a digest of what made them.

It is a cache, and may be deleted. Since the digest covers our own code too, no release reads another's files.
"""

import dataclasses
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from credit.audits.measurement import Measurement
from credit.audits.settings import Sizes
from credit.core.costs import Costs
from credit.core.credit import Credit
from credit.core.digests import digest_of, files_digest
from credit.core.errors import CreditError, require, warn_once, wrap_errors
from credit.core.files import atomic, write_lock
from credit.core.rollouts import Rollouts
from credit.interop.parquet import read_rollouts, write_rollouts
from credit.policy import Policy
from credit.tasks.warm_start import cache_folder
from credit.text.prompts import Example
from credit.training.plan import Plan
from credit.training.provenance import Provenance, data_digests

_TENSORS = "tensors.safetensors"
_DETAIL = "detail."
# Settings of training, which change nothing at a fixed policy.
_UNUSED_SETTINGS = ("progress", "steps", "lr", "eval_every", "save_every", "rollouts_every")


class Part(NamedTuple):
    """What is made, and stored, in one piece. Warm-up batches alone leave the rest empty.

    Attributes:
        true_halves: [2, sketch size], this part's share of two independent estimates of the true gradient.
        references: GRPO and the oracle on `batches`.
    """

    batches: list[Rollouts]
    true_halves: Tensor
    references: dict[str, Measurement]


class TruthStore:
    """`root` is a folder, True for the user's cache, or False to store nothing."""

    def __init__(
        self,
        root: bool | str | os.PathLike[str],
        plan: Plan,
        sizes: Sizes,
        examples: Sequence[Example],
        held_out: Sequence[Example],
    ) -> None:
        self.folder: Path | None = None
        if root is False:
            return
        parent = cache_folder() / "audits" if root is True else Path(root).expanduser()
        require(not parent.is_file(), f"store must be a folder, but {parent} is a file.")
        settings = {key: value for key, value in plan.settings().items() if key not in _UNUSED_SETTINGS}
        provenance = Provenance.of(plan, data_digests(examples, held_out)).to_dict()
        oracle = sizes.oracle(sizes.oracle_method)
        self.folder = parent / digest_of([settings, provenance, oracle, _own_code_digest()])

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).is_dir()

    def read(self, name: str, policy: Policy) -> Part:
        assert self.folder
        folder = self.folder / name
        with wrap_errors(f"Cannot read the stored ground truth in {folder}", "Delete that folder."):
            tensors = load_file(folder / _TENSORS)
            batches = [read_rollouts(folder / f"{number}.parquet") for number in range(int(tensors["batches"]))]
        batches = [with_tokenizer_of(policy, batch) for batch in batches]
        names = [key.removesuffix("/costs") for key in tensors if key.endswith("/costs")]
        references = {name: _measurement_from(_under(name, tensors), batches) for name in names}
        return Part(batches, tensors["true_halves"], references)

    def write(self, name: str, part: Part) -> None:
        """Rollouts that a file would not give back unchanged are not stored, and a warning says so."""
        if self.folder is None:
            return
        tensors = {"batches": torch.tensor(len(part.batches)), "true_halves": part.true_halves}
        for reference, measurement in part.references.items():
            tensors |= {f"{reference}/{key}": value for key, value in _tensors_of(measurement).items()}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with write_lock(self.folder / name), atomic(self.folder / name) as draft:
                draft.mkdir()
                for number, batch in enumerate(part.batches):
                    _write_exactly(batch, draft / f"{number}.parquet")
                save_file({key: value.cpu().clone().contiguous() for key, value in tensors.items()}, draft / _TENSORS)
        except (CreditError, OSError) as error:
            if not self.has(name):  # or else another audit has just stored the same
                warn_once(f"The ground truth is not stored, so the next audit will compute it again. {error}")


def with_tokenizer_of(policy: Policy, stored: Rollouts) -> Rollouts:
    """As the policy would have sampled them."""
    origin = dataclasses.replace(stored.origin, tokenizer=policy.tokenizer)
    return dataclasses.replace(stored, origin=origin).to(policy.device)


def _write_exactly(batch: Rollouts, path: Path) -> None:
    write_rollouts(batch, path)
    for name, cells in read_rollouts(path).columns.items():
        is_same = repr(tuple(cells)) == repr(tuple(batch.columns[name]))
        require(is_same, f"A file would change the column {name!r}. Use text, numbers, lists or dicts.")


def _tensors_of(measurement: Measurement) -> dict[str, Tensor]:
    costs = [measurement.seconds, *dataclasses.astuple(measurement.costs)]
    tensors = {"costs": torch.tensor(costs, dtype=torch.float64), "gradients": torch.stack(measurement.gradients)}
    for number, credit in enumerate(measurement.credits):
        tensors |= {f"{number}/{name}": values for name, values in credit.tensors().items()}
        tensors |= {f"{number}/{_DETAIL}{name}": values for name, values in credit.details.items()}
    return tensors


def _measurement_from(tensors: dict[str, Tensor], batches: list[Rollouts]) -> Measurement:
    credits = []
    for number, batch in enumerate(batches):
        width = batch.action_mask.shape[1]  # a file keeps no padding beyond the longest response
        own = {
            name: (values[:, :width] if values.ndim == 2 else values).to(batch.device)
            for name, values in _under(str(number), tensors).items()
        }
        details = {name.removeprefix(_DETAIL): own.pop(name) for name in list(own) if name.startswith(_DETAIL)}
        credits.append(Credit(batch, **own, details=details, estimator=None))
    seconds, *counts = tensors["costs"].tolist()
    return Measurement(credits, list(tensors["gradients"]), Costs(*map(int, counts)), seconds)


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(f"{prefix}/"): value for key, value in tensors.items() if key.startswith(f"{prefix}/")}


@cache
def _own_code_digest() -> str:
    """Of all but the estimators, which people edit between audits; and of those that the stored parts do use."""
    package = Path(__file__).parents[1]
    files = [file for file in package.glob("*/*.py") if file.parent.name != "estimators"]
    used_estimators = [package / "estimators" / name for name in ("group.py", "oracle.py")]
    return files_digest(sorted([*package.glob("*.py"), *files, *used_estimators]))
