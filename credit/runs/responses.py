"""`Responses`: what the diagnosis reads of one step, whether of a run's own rollouts or of a dump's text."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from credit.core.columns import EPISODE_ENDING
from credit.core.credit import Credit
from credit.core.ops import centre, divide_by_std, group_sizes, tied
from credit.core.row_values import number_groups
from credit.core.tokenize import encode_texts
from credit.interop.records import Record
from credit.interop.reward_cells import parse_reward
from credit.interop.trl_dump import ADVANTAGE
from credit.text.messages import message_text
from credit.text.template import THOUGHT_FIELDS

_VERL_EPS = 1e-6


class TokenCredit(NamedTuple):
    """The text of each token that the policy wrote in a response, and the magnitude of its advantage."""

    texts: Sequence[str]
    credit: np.ndarray


@dataclass(frozen=True, eq=False)
class Responses:
    """One step. Each array has a value for each response.

    Attributes:
        rewards: what the estimator compared; NaN where there was none.
        unscored: true where the reward was None.
        lengths: in `unit`, which is "tokens", or "characters" if the step has not been tokenised.
        credit: the sum of |advantage| over the response.
        contents: equal for equal responses.
        truncated: None if it was not recorded.
        tokens: returns one row's tokens; None without a tokenizer.
    """

    step: int
    rewards: np.ndarray
    unscored: np.ndarray
    groups: np.ndarray
    lengths: np.ndarray
    unit: str
    credit: np.ndarray
    contents: Sequence[Hashable]
    truncated: np.ndarray | None
    tokens: Callable[[int], TokenCredit] | None
    are_episodes: bool = False

    @cached_property
    def compared_groups(self) -> list[np.ndarray]:
        """The scored rows of each group that has at least two."""
        rows = np.flatnonzero(~np.isnan(self.rewards))
        rows = rows[group_sizes(torch.from_numpy(self.groups[rows])).numpy() > 1]
        rows = rows[np.argsort(self.groups[rows], kind="stable")]
        _, starts = np.unique(self.groups[rows], return_index=True)
        return np.split(rows, starts[1:]) if len(rows) else []

    @cached_property
    def is_tied(self) -> np.ndarray:
        """Whether each of `compared_groups` has zero variance."""
        first_rows = [rows[0] for rows in self.compared_groups]
        scored = ~np.isnan(self.rewards)
        by_row = np.zeros(len(scored), dtype=bool)
        by_row[scored] = tied(torch.from_numpy(self.rewards[scored]), torch.from_numpy(self.groups[scored])).numpy()
        return by_row[first_rows]


def responses_of_credit(step: int, credit: Credit) -> Responses:
    """Return a step whose tokens and advantages were saved."""
    rollouts = credit.rollouts
    mask = rollouts.action_mask.numpy()
    magnitudes = credit.advantages.abs().where(credit.loss_mask, 0).double().numpy()
    ids = rollouts.response_ids.numpy()
    outcomes = credit.outcomes.numpy()
    # An estimator that needs no reward, such as distillation, gives every response without one the outcome 0.
    has_no_reward = bool(rollouts.rewards.isnan().all()) and not outcomes.any()

    def tokens(row: int) -> TokenCredit:
        positions = np.flatnonzero(mask[row])
        texts = rollouts.spelling[row] if rollouts.spelling else rollouts[row].tokens()[0]
        return TokenCredit([texts[position] for position in positions], magnitudes[row, positions])

    return Responses(
        step=step,
        rewards=np.full_like(outcomes, np.nan) if has_no_reward else outcomes,
        unscored=np.isnan(outcomes),
        groups=rollouts.groups.numpy(),
        lengths=mask.sum(-1),
        unit="tokens",
        credit=magnitudes.sum(-1),
        contents=[ids[row, mask[row]].tobytes() for row in range(len(rollouts))],
        truncated=rollouts.truncated.numpy(),
        tokens=tokens,
        are_episodes=EPISODE_ENDING in rollouts.columns,
    )


def responses_of_dump(step: int, records: Sequence[Record], advantages: np.ndarray, tokenizer: Any) -> Responses:
    """Return a step of a dump. A response is tokenised only when its tokens are asked for."""
    texts = [written_text(record.response) for record in records]
    lengths = np.array([len(text) for text in texts])
    rewards = np.array([record.reward for record in records])

    def tokens(row: int) -> TokenCredit:
        (ids,), spelling = encode_texts(tokenizer, [texts[row]])
        pieces = spelling[0] if spelling else tokenizer.convert_ids_to_tokens(ids.tolist())
        return TokenCredit(pieces, np.full(len(pieces), abs(advantages[row])))

    return Responses(
        step=step,
        rewards=rewards,
        unscored=np.isnan(rewards),
        groups=number_groups([record.group for record in records]).numpy(),
        lengths=lengths,
        unit="characters",
        credit=np.abs(advantages) * lengths,
        contents=texts,
        truncated=None,
        tokens=None if tokenizer is None else tokens,
        are_episodes=any(not isinstance(record.response, str) and len(record.response) > 1 for record in records),
    )


def dumped_advantages(records: Sequence[Record], host: str) -> np.ndarray:
    """Return each response's advantage: the one that TRL logged, or for verl, which logs none, GRPO's."""
    if host == "trl":
        logged = [parse_reward(record.extras[ADVANTAGE], delimiter=";") for record in records]
        return np.nan_to_num(np.array(logged, dtype=float))
    rewards = torch.tensor([record.reward for record in records], dtype=torch.float64)
    scored = ~rewards.isnan()
    groups = number_groups([record.group for record in records])[scored]
    advantages = torch.zeros_like(rewards)
    advantages[scored] = divide_by_std(centre(rewards[scored], groups), rewards[scored], groups, _VERL_EPS)
    return advantages.numpy()


def written_text(response: Any) -> str:
    """Return what the policy wrote in a response, which is text or chat messages."""
    if isinstance(response, str):
        return response
    parts = []
    for message in response:
        if message["role"] == "assistant":
            parts += [str(message.get(field) or "") for field in THOUGHT_FIELDS]
            parts += [message_text(message), str(message.get("tool_calls") or "")]
    return "".join(parts)
