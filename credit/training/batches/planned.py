"""The `BatchSource` of a run: its curriculum and its kind of batches, put together."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from credit.core.chain import under_prefix
from credit.core.columns import PROMPT_INDEX
from credit.core.credit import Credit
from credit.training.batches import state
from credit.training.batches.parts import Batches, Curriculum, RunParts
from credit.training.batches.shuffled import ShuffledPrompts
from credit.training.batches.source import Batch, Prompts, Round


class PlannedBatches(ShuffledPrompts):
    def __init__(self, run: RunParts, curriculum: Curriculum | None, batches: Batches) -> None:
        super().__init__(run.examples, run.config, warn=run.dist.is_main)
        self._run = run
        self._curriculum = curriculum
        self._batches = batches
        self._step = 0
        self._parts: dict[str, Batches | Curriculum] = {
            "batches": self._batches,
            **({"curriculum": curriculum} if curriculum else {}),
        }
        for part in self._parts.values():
            part.state.clear()
            part.start(run)

    def first_indices(self, step: int) -> list[int]:
        chosen = self._curriculum.choose(self._run, step) if self._curriculum else super().first_indices(step)
        return self._batches.indices(self._run, step, chosen)

    def prompts_at(self, indices: list[int], seed: int | None = None) -> Prompts:
        if self._curriculum is None:
            return super().prompts_at(indices, seed)
        return Prompts([self._examples[index] | {PROMPT_INDEX: index} for index in indices], seed)

    def choose_prompts(self, step: int, rounds: Sequence[Round]) -> Prompts | None:
        prompts = super().choose_prompts(step, rounds) if self._batches.generates else None
        return prompts and prompts._replace(sampler=self._batches.sampler(self._run, step))

    def make_batch(self, step: int, rounds: Sequence[Round]) -> Batch:
        self._step = step
        if not self._batches.generates:
            return self._batches.from_examples(self._run, self.prompts_at(self.first_indices(step)).examples)
        return self._batches.batch(self._run, step, super().make_batch(step, rounds))

    def update(self, credit: Credit) -> None:
        for part in self._parts.values():
            part.update(self._run, self._step, credit)
        self._batches.state.update(self._batches.next_state)
        self._batches.next_state.clear()

    def state_dict(self) -> Mapping[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for prefix, part in self._parts.items():
            tensors |= {f"{prefix}/{part.name}/{name}": value for name, value in state.as_tensors(part.state).items()}
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for prefix, part in self._parts.items():
            state.load(part.state, under_prefix(tensors, f"{prefix}/{part.name}/"))
