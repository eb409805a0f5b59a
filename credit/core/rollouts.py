"""`Rollouts`: an immutable batch of sampled responses."""

import dataclasses
import math
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from credit.core.detokenize import Detokenizer
from credit.core.errors import CreditError, require, require_known
from credit.core.from_tensors import fields_from_tensors
from credit.core.ops import length_mask, on_last_token
from credit.core.origin import Origin, SignalSource
from credit.core.padding import pad_ids, pad_rows, require_rows
from credit.core.row_values import number_groups, prompt_key, reward_tensor
from credit.core.tokenize import encode_start, encode_texts

if TYPE_CHECKING:
    from credit.views.heatmap import HeatMap
    from credit.views.tree import Tree

# Names that always mean one number per token, so that a wrong length is an error and not a column of lists.
_PER_TOKEN = {
    "logprobs",
    "sampler_logprobs",
    "ref_logprobs",
    "entropy",
    "values",
    "token_rewards",
    "turn_rewards",
    "advantages",
}


class FrozenDict(dict[str, Any]):
    """A dict that refuses changes but, unlike a mapping proxy, can be copied and sent to other processes."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("Rollouts are immutable. Use rollouts.with_signals(...) or rollouts.with_columns(...).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


@dataclass(frozen=True, eq=False, repr=False)
class Rollouts:
    """B responses of up to T tokens, each to a prompt of up to P tokens. Token tensors are right-padded.

    Attributes:
        prompt_ids, prompt_lengths: [B, P] and [B].
        response_ids, response_lengths: [B, T] and [B]: the ids as sampled, stop token included.
        action_mask: [B, T], false on padding and on text that the policy did not write.
        rewards: [B] float64; NaN where the reward was `None`.
        groups: [B] integers; rows with the same one answer the same prompt. They need not be adjacent.
        truncated: [B], true where the length limit cut the response off.
        prompt_keys: B strings that identify a prompt across batches.
        signals: per-token tensors, [B, T, ...], by name.
        columns: per-response values of any type, by name.
        temperature: the sampling temperature.
        retokenized: true if the ids come from encoding text, and so may not be the ones sampled.
        spelling: each token's text, if it came with the batch. `tokens` gives it in any case.
        origin: the tokenizer, policy and reward that made the batch, where known. They are not saved.
    """

    prompt_ids: Tensor
    prompt_lengths: Tensor
    response_ids: Tensor
    response_lengths: Tensor
    action_mask: Tensor
    rewards: Tensor
    groups: Tensor
    truncated: Tensor
    prompt_keys: tuple[str, ...]
    signals: Mapping[str, Tensor] = field(default_factory=dict)
    columns: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    temperature: float = 1.0
    retokenized: bool = False
    spelling: tuple[tuple[str, ...], ...] | None = None
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        object.__setattr__(self, "signals", FrozenDict(self.signals))
        object.__setattr__(self, "columns", FrozenDict({name: tuple(rows) for name, rows in self.columns.items()}))
        shape = self.response_ids.shape
        for name, rows in {**self.tensors(), "prompt_keys": self.prompt_keys, **self.columns}.items():
            require_rows(name, rows, shape[0])
        for name, tensor in {"action_mask": self.action_mask, **self.signals}.items():
            require(tensor.shape[:2] == shape, f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}.")
        require(0 < self.temperature < math.inf, f"temperature must be positive, not {self.temperature}.")

    @classmethod
    def from_lists(
        cls,
        responses: Sequence[Sequence[int]],
        rewards: Sequence[float | None],
        groups: Sequence[Hashable],
        prompts: Sequence[Sequence[int]] | None = None,
        action_mask: Sequence[Sequence[int]] | None = None,
        *,
        truncated: Sequence[bool] | None = None,
        temperature: float = 1.0,
        **signals: Sequence[Any],
    ) -> Self:
        """Build a batch from ragged lists with one entry per response.

        A further argument becomes a signal if it holds a number (or an array) for every token, else a column.
        """
        count = len(responses)
        require(count > 0, "There are no responses. Give at least one.")
        given = {"rewards": rewards, "groups": groups, "prompts": prompts, "action_mask": action_mask, **signals}
        for name, rows in given.items():
            if rows is not None:
                require_rows(name, rows, count)
        response_ids, lengths = pad_ids("responses", responses)
        prompt_ids, prompt_lengths = pad_ids("prompts", [[]] * count if prompts is None else prompts)
        mask = length_mask(lengths, response_ids.shape[1])
        if action_mask is not None:
            written = pad_rows("action_mask", action_mask, lengths)
            require(((written == 0) | (written == 1)).all(), "action_mask may hold only 0 and 1.")
            mask = written.bool()
        labels = [group.item() if isinstance(group, Tensor | np.generic) else group for group in groups]
        if truncated is None:
            truncated = [False] * count
        prompt_keys = map(str, labels) if prompts is None else map(prompt_key, prompts)
        rollouts = cls(
            prompt_ids=prompt_ids,
            prompt_lengths=prompt_lengths,
            response_ids=response_ids,
            response_lengths=lengths,
            action_mask=mask,
            rewards=reward_tensor(rewards),
            groups=number_groups(labels),
            truncated=torch.tensor([bool(cut) for cut in truncated]),
            prompt_keys=tuple(prompt_keys),
            temperature=temperature,
        )
        per_token = {}
        per_response = {}
        for name, rows in signals.items():
            try:
                per_token[name] = pad_rows(name, rows, lengths)
            except CreditError:
                if name in _PER_TOKEN:
                    raise
                per_response[name] = rows
        return rollouts.with_signals(**per_token).with_columns(**per_response)

    @classmethod
    def from_texts(
        cls,
        tokenizer: Any,
        prompts: Sequence[str],
        responses: Sequence[str],
        rewards: Sequence[float | None],
        groups: Sequence[Hashable] | None = None,
    ) -> Self:
        """Build a batch by encoding text; it is marked `retokenized`. Without `groups`, equal prompts form a group."""
        ids, spelling = encode_texts(tokenizer, responses)
        rollouts = cls.from_lists(
            ids,
            rewards,
            prompts if groups is None else groups,
            [encode_start(tokenizer, prompt) for prompt in prompts],
        )
        rollouts = rollouts.with_columns(prompt=prompts, completion=responses).with_tokenizer(tokenizer)
        return dataclasses.replace(rollouts, retokenized=True, spelling=spelling)

    @classmethod
    def from_tensors(
        cls,
        responses: Tensor,
        mask: Tensor,
        rewards: Tensor,
        groups: Any,
        prompts: Tensor | None = None,
        prompt_mask: Tensor | None = None,
        *,
        temperature: float = 1.0,
        **signals: Tensor,
    ) -> "Rollouts":
        """Build a batch from padded tensors, on the device of `responses`.

        Args:
            responses, mask: [B, T], right-padded. The mask is 0 on padding and on text that the policy did not write.
            rewards: [B]; or [B, T], whose sums are the outcomes.
            groups: a tensor, an array or a list of B hashable values.
            prompts, prompt_mask: [B, P], padded on either side. Only an estimator that reads a model needs them.
        """
        fields, signals = fields_from_tensors(responses, mask, rewards, groups, prompts, prompt_mask, signals)
        return Rollouts(**fields, temperature=temperature).with_signals(**signals)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the batch as Parquet, atomically."""
        from credit.interop.parquet import write_rollouts

        write_rollouts(self, path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        tokenizer: Any = None,
        *,
        prompt: str | None = None,
        response: str | None = None,
        reward: str | Sequence[str] | None = None,
        group: str | None = None,
        reward_weights: Sequence[float] = (),
        chat: bool = False,
        allow_padding: bool = False,
    ) -> "Rollouts":
        """Read a file that `save` wrote; a dump of TRL or verl; a table of responses; or a folder of those.

        Args:
            tokenizer: an object, a hub name or a folder. Text needs one, and comes back marked `retokenized`.
            prompt, response, reward, group: the columns that hold these, if they have other names. Several reward
                columns are summed by `reward_weights`. Without groups, equal prompts within a `step` form one.
            chat: put text prompts through the chat template.
            allow_padding: load a table in which a few long texts make nearly all of the batch padding.
        """
        from credit.interop.loading import load_rollouts
        from credit.interop.records import Columns

        columns = Columns(prompt, response, reward, group, tuple(reward_weights))
        rollouts = load_rollouts(path, tokenizer, columns, chat=chat, allow_padding=allow_padding)
        return rollouts.with_origin(source_name=os.path.basename(os.path.abspath(path)))

    def tokens(self) -> list[list[str]]:
        """Return each response's tokens as text, which join to the response. Without a tokenizer, their ids.

        A character that takes several tokens stands under the first, and the others are empty.
        """
        return self.decode_tokens() if self.spelling is None else [list(pieces) for pieces in self.spelling]

    def decode_tokens(self) -> list[list[str]]:
        """Return each response's tokens as text, as `tokens` does, but always from the ids."""
        responses = self.unpad(self.response_ids)
        if self.tokenizer is None:
            return [[f" {token}" for token in ids] for ids in responses]
        detokenizer = self.detokenizer()
        return [detokenizer.pieces(row, ids) for row, ids in enumerate(responses)]

    def detokenizer(self) -> Detokenizer:
        require(
            self.tokenizer is not None,
            "This reads the responses as text, but the rollouts have no tokenizer. Pass tokenizer= or policy= to "
            "credit.estimate, or use rollouts.with_tokenizer(...).",
        )
        return Detokenizer(self.tokenizer, self.prompt_ids, self.prompt_lengths, self.columns.get("prompt"))

    def show(self, *names: str, limit: float | None = None) -> "HeatMap":
        """Show the responses as text, coloured by each of the named signals. See `Credit.show`."""
        from credit.views.heatmap import heat_map

        return heat_map(self, self.signals, names, limit)

    def tree(self, group: int | None = None) -> "Tree":
        """Return the prefix tree of a group (by default the first), with the mean reward under each node."""
        from credit.views.tree import Tree

        return Tree(self, group)

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        return self.response_ids.device

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that turns its ids into text, or None."""
        return self.origin.tokenizer

    def to(self, device: torch.device | str) -> Self:
        """Return a copy with its tensors on that device."""
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        signals = {name: tensor.to(device) for name, tensor in self.signals.items()}
        return dataclasses.replace(self, **moved, signals=signals)

    def with_signals(self, /, **signals: Tensor | Sequence[Sequence[float]]) -> Self:
        """Return a copy with further per-token values, each a [B, T, ...] tensor or ragged lists."""
        tensors = {}
        for name, rows in signals.items():
            padded = rows if isinstance(rows, Tensor) else pad_rows(name, rows, self.response_lengths, self._width)
            tensors[name] = padded.detach().to(self.device)
        return dataclasses.replace(
            self, signals={**self.signals, **tensors}, origin=self.origin.without_sources(tensors)
        )

    def without_signals(self, *names: str) -> Self:
        """Return a copy without these signals, so that `credit.estimate` computes them again."""
        require_known("signal", names, self.signals)
        signals = {name: values for name, values in self.signals.items() if name not in names}
        return dataclasses.replace(self, signals=signals, origin=self.origin.without_sources(names))

    def with_columns(self, /, **columns: Sequence[Any]) -> Self:
        """Return a copy with further per-response values."""
        plain = {}
        for name, values in columns.items():
            plain[name] = tuple(values.tolist() if isinstance(values, Tensor | np.ndarray) else values)
        return dataclasses.replace(self, columns={**self.columns, **plain})

    def with_rewards(self, rewards: Sequence[float | None]) -> Self:
        """Return a copy with other rewards. It forgets what gave the old ones, and the signals computed from that."""
        from_reward = [name for name in self.signals if self.origin.sources.get(name, SignalSource()).role == "reward"]
        rollouts = self.without_signals(*from_reward)
        origin = rollouts.origin.with_model("reward", None)
        return dataclasses.replace(rollouts, rewards=reward_tensor(rewards).to(self.device), origin=origin)

    def with_prompt_ids(self, prompts: Sequence[Sequence[int]]) -> Self:
        """Return the same responses after other prompts."""
        ids, lengths = pad_ids("The changed prompts", prompts)
        return dataclasses.replace(self, prompt_ids=ids.to(self.device), prompt_lengths=lengths.to(self.device))

    def with_tokenizer(self, tokenizer: Any) -> Self:
        """Return a copy that knows the tokenizer of its ids, for whatever reads the responses as text."""
        return dataclasses.replace(self, origin=dataclasses.replace(self.origin, tokenizer=tokenizer))

    def with_origin(self, **changes: Any) -> Self:
        return dataclasses.replace(self, origin=dataclasses.replace(self.origin, **changes))

    def terminal_rewards(self, outcomes: Tensor) -> Tensor:
        """Return [B, T] float32: the signal `turn_rewards`, if any, and the rest of each outcome on the last action."""
        if "turn_rewards" not in self.signals:
            return on_last_token(outcomes.float(), self.action_mask)
        turn_rewards = self.signals["turn_rewards"].double().where(self.action_mask, 0)
        rest = outcomes - turn_rewards.sum(-1)
        return (turn_rewards + on_last_token(rest, self.action_mask)).float()

    def unpad(self, per_token: Tensor) -> list[list[Any]]:
        """Return a [B, T] tensor as one list per response, without padding."""
        return [row[:n] for row, n in zip(per_token.tolist(), self.response_lengths.tolist(), strict=True)]

    def prompt_of(self, row: int) -> list[int]:
        """Return a row's prompt ids, without padding."""
        return self.prompt_ids[row, : self.prompt_lengths[row]].tolist()

    def row_numbers(self, rows: int | slice | Sequence[int] | Tensor) -> Tensor:
        """Return the rows that an index, a slice, a list or a mask picks."""
        index = rows if isinstance(rows, int | slice | Tensor) else list(rows)
        return torch.arange(len(self), device=self.device)[index].reshape(-1)

    def __len__(self) -> int:
        return len(self.response_ids)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> Self:
        """Return the chosen rows with all their signals and columns. The padded widths stay as they are."""
        index = self.row_numbers(rows)
        picked = index.tolist()
        tensors: dict[str, Any] = {name: tensor[index] for name, tensor in self.tensors().items()}
        return dataclasses.replace(
            self,
            **tensors,
            prompt_keys=tuple(self.prompt_keys[row] for row in picked),
            spelling=None if self.spelling is None else tuple(self.spelling[row] for row in picked),
            signals={name: tensor[index] for name, tensor in self.signals.items()},
            columns={name: tuple(values[row] for row in picked) for name, values in self.columns.items()},
        )

    def __repr__(self) -> str:
        return (
            f"Rollouts({len(self)} responses in {len(self.groups.unique())} groups, "
            f"{int(self.action_mask.sum())} tokens, signals={list(self.signals)}, columns={list(self.columns)}"
            f"{', retokenized' if self.retokenized else ''})"
        )

    @property
    def _width(self) -> int:
        return self.response_ids.shape[1]

    def tensors(self) -> dict[str, Tensor]:
        """Return the attributes that are tensors, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
