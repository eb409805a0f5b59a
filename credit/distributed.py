"""`DistContext`: the processes that a launcher started for one run. Alone, each method does the plain thing."""

import atexit
import dataclasses
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from credit.core.chain import Chain
from credit.core.concatenate import concatenate
from credit.core.credit import Credit
from credit.core.errors import CreditError, require
from credit.core.estimation import run_chain
from credit.core.origin import Origin
from credit.core.rollouts import Rollouts

T = TypeVar("T")
_PATIENCE = timedelta(hours=6)  # the others wait while one runs a slow reward or estimator


@dataclasses.dataclass(frozen=True)
class DistContext:
    """`group` carries Python objects between the run's own processes, on the CPU."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This process's part of `count` things. It may be empty."""
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def everyone(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. If one fails, all raise, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            own = work()
        except Exception as error:
            cause = str(error) if isinstance(error, CreditError) else f"{type(error).__name__}: {error}"
            dist.all_gather_object(outcomes, cause, self.group)
            raise
        dist.all_gather_object(outcomes, None, self.group)
        for rank, cause in enumerate(outcomes):
            require(cause is None, f"Process {rank} failed: {cause}")
        dist.all_gather_object(outcomes, own, self.group)
        return outcomes

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only the first process does the work, and all get its result or its error."""
        if self.size == 1:
            return work()
        result: list[Any] = [None]
        self.everyone(lambda: result.__setitem__(0, work()) if self.leads else None)
        dist.broadcast_object_list(result, 0, self.group)
        return result[0]

    def gather(self, work: Callable[[], Rollouts | None], origin: Origin, device: torch.device) -> Rollouts:
        """The processes' rollouts as one batch, in the order of their ranks. One may have none."""
        parts = self.everyone(work if self.size == 1 else lambda: _portable(work()))
        if self.size == 1 and parts[0] is not None:
            return parts[0]
        return dataclasses.replace(concatenate([part for part in parts if part]).to(device), origin=origin)

    def estimate(self, rollouts: Rollouts, chain: Chain, models: Mapping[str, Any]) -> Credit:
        """The first process's credit for the whole batch."""
        if self.size == 1:
            return run_chain(rollouts, chain, models)

        def work() -> list[dict[str, Tensor]]:
            credit = run_chain(rollouts, chain, models)
            fields = {name: value for name, value in vars(credit).items() if isinstance(value, Tensor)}
            added = {name: value for name, value in credit.rollouts.signals.items() if name not in rollouts.signals}
            return [{name: value.cpu() for name, value in each.items()} for each in (fields, credit.details, added)]

        tensors = self.from_leader(work)
        fields, details, added = ({name: value.to(rollouts.device) for name, value in each.items()} for each in tensors)
        return Credit(rollouts.with_signals(**added), **fields, details=details)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Within it, all draw the first process's random numbers. Afterwards the others go on with their own."""
        own = None if self.leads else _random_state()
        if self.size > 1:
            _restore(self.from_leader(_random_state))
        try:
            yield
        finally:
            if own:
                _restore(own)

    def own_rows(self, groups: Tensor, loads: Tensor) -> Tensor:
        """[B]: the rows that this process trains on. Whole groups go, heaviest first, to whoever has least."""
        if self.size == 1:
            return torch.ones_like(groups, dtype=torch.bool)
        index = groups.unique(return_inverse=True)[1]
        totals = torch.zeros_like(index).index_add_(0, index, loads).tolist()
        burdens, owners = [0] * self.size, [0] * len(totals)
        for group in sorted(range(len(totals)), key=lambda group: -totals[group]):
            owners[group] = burdens.index(min(burdens))
            burdens[owners[group]] += totals[group]
        return index.new_tensor(owners)[index] == self.rank

    def sum_gradients(self, weights: Iterable[Tensor]) -> None:
        """Once for each optimiser step, since processes make unequal numbers of backward passes, or none."""
        if self.size > 1:
            pending = []
            for weight in weights:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                pending.append(
                    dist.all_reduce(weight.grad, group=None if weight.is_cuda else self.group, async_op=True)
                )
            for each in pending:
                each.wait()

    def total(self, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """By name, the sum over the processes that have it."""
        parts = self.everyone(lambda: numbers)
        return {name: sum(part.get(name, 0) for part in parts) for part in parts for name in part}


def launched_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def require_single_process(what: str) -> None:
    require(launched_size() == 1, f"{what} runs in one process, and {launched_size()} were started. Drop the launcher.")


def init_distributed() -> DistContext:
    """The processes of torchrun or accelerate launch, or of a process group that is already there."""
    if launched_size() == 1:
        return DistContext()
    if not dist.is_initialized():
        if torch.cuda.is_available():
            place, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
            require(place < gpus, f"More processes were started on this machine than its {gpus} GPUs. Start fewer.")
            torch.cuda.set_device(place)
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return _team_of(dist.group.WORLD)


def is_sharded(model: Any) -> bool:
    """Whether FSDP or ZeRO-3 has split its weights among processes."""
    marks = ("ds_id", "device_mesh", "_is_flat_param")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


@cache
def _team_of(world: Any) -> DistContext:
    return DistContext(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_PATIENCE))


def _random_state() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu


def _restore(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    if state[3] is not None:
        torch.cuda.set_rng_state(state[3])


def _portable(rollouts: Rollouts | None) -> Rollouts | None:
    return None if rollouts is None else dataclasses.replace(rollouts.to("cpu"), origin=Origin())
