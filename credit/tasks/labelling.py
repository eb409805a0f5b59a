"""Tasks in which a tiny model labels the words of its prompt by a hidden table, which its teacher had partly wrong.

    w7 w2 w7 =   ->   c a c

Every token is a decision, so one reward says little about each. docs/audit.md compares the four.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from credit.core.errors import require
from credit.rewards.automaton import FINISHED, AutomatonReward, Transitions
from credit.tasks.task import Task
from credit.tasks.warm_start import PAD, warm_start
from credit.text.prompts import Example

LABELS = tuple("abcdefgh")
TRAINING_PROMPTS, HELD_OUT = 2048, 64
_TOKENS_A_LESSON = 1024


@dataclass(frozen=True)
class Labelling(Task):
    """`decisions` is the number of words in a prompt. Each `start` is another warm start, with its own table.

    A label's id is its number, and a word's id follows them.
    """

    teacher: ClassVar[str]  # tasks with one teacher share their warm starts
    word_count: ClassVar[int]
    contexts: ClassVar[int] = 1  # the table has an entry for each word in each of these
    # The teacher's chances of the right label and of one fixed wrong one: for most entries, and for the misled share.
    sound: ClassVar[tuple[float, float]] = (0.6, 0.3)
    misled: ClassVar[tuple[float, float]] = (0.3, 0.6)
    misled_share: ClassVar[float] = 0.5
    tokens_a_decision: ClassVar[int] = 1

    decisions: int = 32
    start: int = 0

    def check(self) -> None:
        require(1 <= self.decisions <= 1024, f"{self.name}: decisions must be from 1 to 1024.")
        require(self.start >= 0, f"{self.name}: start must be 0 or more.")

    def presets(self) -> dict[str, Any]:
        return {
            "reward": "labels",
            "steps": 100,
            "lr": 1e-3,
            "prompts_per_step": 4,
            "group_size": 4,
            "max_new_tokens": self.tokens_a_decision * self.decisions,
            "micro_batch_tokens": 4096,
            "eval_every": 25,
            "eval_prompts": HELD_OUT,
            "eval_samples": 1,
            "precision": "fp32",
            **self.defaults,
        }

    @cached_property
    def words(self) -> tuple[str, ...]:
        return (*LABELS, *(f"w{number}" for number in range(self.word_count)), "=", PAD)

    @cached_property
    def table(self) -> tuple[Tensor, Tensor]:
        """The right label of each entry, [words, contexts]; and the teacher's chances, [words, contexts, labels]."""
        generator, count = torch.Generator().manual_seed(self.start), self.word_count * self.contexts
        right = torch.randint(len(LABELS), (count, 1), generator=generator)
        wrong = (right + torch.randint(1, len(LABELS), (count, 1), generator=generator)) % len(LABELS)
        misled = torch.randperm(count, generator=generator)[:, None] < self.misled_share * count
        pairs = torch.tensor(self.misled).where(misled, torch.tensor(self.sound))
        chances = torch.zeros(count, len(LABELS)).scatter_(1, torch.cat([right, wrong], 1), pairs)
        chances += (1 - chances.sum(-1, keepdim=True)) / len(LABELS)
        return right.view(self.word_count, -1), chances.view(self.word_count, self.contexts, -1)

    def model(self) -> Path:
        key = f"{self.teacher}-v1-decisions{self.decisions}-start{self.start}"
        return warm_start(key, self.words, self.demonstrations, self.decisions + 1, steps=600, seed=self.start)

    def reward(self, name: str) -> Any:
        return {"labels": AutomatonReward(name, self._grade_all, self._moves_of_ids), "marked": self.marked}.get(
            name, name
        )

    def marked(self, prompts: Sequence[str], completion_ids: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
        """The reward, and for each label 1 if the table calls it right, else 0: whether or not it is graded."""
        right, results = self.table[0].tolist(), []
        for prompt, ids, reward in zip(prompts, completion_ids, self._grade_all(prompts, completion_ids), strict=True):
            contexts = [0, *ids] if self.contexts > 1 else [0] * len(ids)
            items = zip(cycle(_word_numbers(prompt)), contexts, ids)
            scores = [float(right[word][context : context + 1] == [token]) for word, context, token in items]
            results.append({"reward": reward, "tokens": scores})
        return results

    def data(self) -> tuple[Any, Any]:
        drawn = self.draw_words(TRAINING_PROMPTS + HELD_OUT, torch.Generator().manual_seed(self.start + 1))
        prompts = [" ".join([*(f"w{number}" for number in row), "="]) for row in drawn.tolist()]
        return prompts[HELD_OUT:], prompts[:HELD_OUT]

    def prepare(self, examples: list[Example]) -> list[Example]:
        known = set(self.words[len(LABELS) : -2])
        for example in examples:
            *words, last = str(example["prompt"]).split() or [""]
            require(
                last == "=" and len(words) == self.decisions and known.issuperset(words),
                f"{self.name} cannot grade the prompt {example['prompt']!r:.60}. Write {self.decisions} words from w0 "
                f"to w{self.word_count - 1}, and then =.",
            )
        return examples

    def demonstrations(self) -> Tensor:
        words = torch.randint(self.word_count, (max(4, _TOKENS_A_LESSON // self.decisions), self.decisions))
        return torch.column_stack(
            [words + len(LABELS), torch.full((len(words),), len(self.words) - 2), self.teach(words)]
        )

    def draw_words(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randint(self.word_count, (count, self.decisions), generator=generator)

    def teach(self, words: Tensor) -> Tensor:
        """The teacher's responses to prompts whose words, by number, are [B, decisions]."""
        return torch.multinomial(self.table[1][words.flatten(), 0], 1).view_as(words)

    def grade(self, entries: Sequence[Sequence[int]], words: Sequence[int], ids: Sequence[int]) -> float:
        """One response's reward, given each word's row of right labels. It may be edited, or cut short."""
        raise NotImplementedError

    def moves(self, words: Tensor, hits: Tensor) -> list[Transitions]:
        """The same reward as an automaton. `hits` is [P, decisions, contexts, V]: true at the right label."""
        raise NotImplementedError

    def _grade_all(self, prompts: Sequence[str], completion_ids: Sequence[Sequence[int]]) -> list[float]:
        require(
            all(max(ids, default=0) < len(self.words) for ids in completion_ids),
            f"{self.name} grades its own tiny vocabulary. Leave out model=, or use another task.",
        )
        right, pairs = self.table[0].tolist(), zip(map(_word_numbers, prompts), completion_ids, strict=True)
        return [self.grade([right[word] for word in words], words, ids) for words, ids in pairs]

    def _moves_of_ids(self, prompt_ids: Tensor) -> list[Transitions]:
        words = prompt_ids[:, :-1] - len(LABELS)
        return self.moves(words, self.table[0][words][..., None] == torch.arange(len(self.words)))


@dataclass(frozen=True)
class Lookup(Labelling, name="lookup"):
    """The reward is the share of labels that are right."""

    teacher, word_count = "lookup", 64

    def grade(self, entries: Sequence[Sequence[int]], words: Sequence[int], ids: Sequence[int]) -> float:
        return sum(entry[0] == token for entry, token in zip(entries, ids, strict=False)) / len(words)

    def moves(self, words: Tensor, hits: Tensor) -> list[Transitions]:
        return [
            Transitions(torch.zeros_like(hit, dtype=torch.long), hit.double() / self.decisions)
            for hit in hits.unbind(1)
        ]


@dataclass(frozen=True)
class Pivot(Labelling, name="pivot"):
    """The model of `lookup`, but each prompt has one of the words w0 to w7, and only its label is scored."""

    defaults = {"eval_samples": 4}
    teacher, word_count = "lookup", 64
    pivots: ClassVar[int] = 8

    def draw_words(self, count: int, generator: torch.Generator) -> Tensor:
        words = torch.randint(self.pivots, self.word_count, (count, self.decisions), generator=generator)
        places, pivots = (
            torch.randint(high, (count, 1), generator=generator) for high in (self.decisions, self.pivots)
        )
        return words.scatter_(1, places, pivots)

    def grade(self, entries: Sequence[Sequence[int]], words: Sequence[int], ids: Sequence[int]) -> float:
        items = zip(entries, words, ids, strict=False)
        return float(sum(entry[0] == token for entry, word, token in items if word < self.pivots))

    def moves(self, words: Tensor, hits: Tensor) -> list[Transitions]:
        scored = hits & (words < self.pivots)[..., None, None]
        return [Transitions(torch.zeros_like(hit, dtype=torch.long), hit.double()) for hit in scored.unbind(1)]


@dataclass(frozen=True)
class Relay(Labelling, name="relay"):
    """As `lookup`, but the right label depends on the one written before it. After a non-label, none is right."""

    teacher, word_count, contexts = "relay", 8, len(LABELS)

    def teach(self, words: Tensor) -> Tensor:
        labels = [torch.zeros(len(words), dtype=torch.long)]
        for word in words.unbind(1):
            labels.append(torch.multinomial(self.table[1][word, labels[-1]], 1)[:, 0])
        return torch.column_stack(labels[1:])

    def grade(self, entries: Sequence[Sequence[int]], words: Sequence[int], ids: Sequence[int]) -> float:
        items = zip(entries, [0, *ids], ids, strict=False)
        return sum(before < len(LABELS) and entry[before] == token for entry, before, token in items) / len(words)

    def moves(self, words: Tensor, hits: Tensor) -> list[Transitions]:
        earned = torch.nn.functional.pad(hits.double(), (0, 0, 0, 1)) / self.decisions
        following = torch.arange(len(self.words)).clamp(max=len(LABELS))
        return [Transitions(following.expand_as(each), each) for each in earned.unbind(1)]


@dataclass(frozen=True)
class Memo(Labelling, name="memo"):
    """The model notes a label for each word, and then copies its notes as answers. The reward is 1 if all are right.

    No note is graded, though it decides an answer `decisions` tokens later. Editing one changes no reward.
    """

    defaults = {"eval_samples": 4, "lr": 5e-4}
    teacher, word_count, tokens_a_decision = "memo", 16, 2
    sound, misled, misled_share = (0.9, 0.08), (0.38, 0.6), 0.25
    miscopy_rate: ClassVar[float] = 0.01

    decisions: int = 6

    def check(self) -> None:
        super().check()
        require(self.decisions <= 10, "memo: decisions must be at most 10, since each doubles the oracle's work.")

    def teach(self, words: Tensor) -> Tensor:
        notes = super().teach(words)
        answers = notes.where(torch.rand(notes.shape) >= self.miscopy_rate, torch.randint_like(notes, len(LABELS)))
        return torch.column_stack([notes, answers])

    def grade(self, entries: Sequence[Sequence[int]], words: Sequence[int], ids: Sequence[int]) -> float:
        return float(list(ids[len(words) : 2 * len(words)]) == [entry[0] for entry in entries])

    def moves(self, words: Tensor, hits: Tensor) -> list[Transitions]:
        """A state's bits say which of the notes not yet copied are right, since that is what the policy will read."""
        count, moves = self.decisions, []
        for place, hit in enumerate(hits.unbind(1)):
            following = torch.arange(2**place)[:, None] + 2**place * hit
            moves.append(Transitions(following, torch.zeros(()).double().expand_as(following)))
        for place, hit in enumerate(hits.unbind(1)):
            following = (torch.arange(2 ** (count - place))[:, None] // 2).where(hit, FINISHED)
            moves.append(Transitions(following, (hit & (place == count - 1)).double().expand_as(following)))
        return moves


@lru_cache(maxsize=256)
def _word_numbers(prompt: str) -> tuple[int, ...]:
    return tuple(int(word[1:]) for word in prompt.split()[:-1])
