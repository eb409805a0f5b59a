"""Where sampled tokens lie in the text that they spell, and the words and sentences that they make up.

Positions come from decoding the sampled ids. Encoding the text again need not give those ids back.
"""

import re
import sys
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.errors import blamed_on, require
from credit.core.rollouts import Rollouts

Span = tuple[int, int]
Unit = Literal["tokens", "words", "sentences"]

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Han, where each character stands for a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:['\u2019\u0300-\u036f]+[^\W{_UNSPACED}]*)*|\S")
SENTENCE_END = re.compile(r"[.!?][\"')\]\u201d]*\s+|[\u3002\uff01\uff1f]+\s*|\n\s*")
_LONGEST_CONTEXT, _TEXTS_AT_ONCE = 8, 1000


class Speller:
    """Decodes a batch's responses, without special tokens, as they read after their prompts.

    Alone, the tokens of " great" may decode to "great", which would join the prompt's last word.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        require(
            rollouts.tokenizer is not None,
            "This reads the responses as text, but the rollouts have no tokenizer. Pass tokenizer= or policy= to "
            "credit.estimate, or use rollouts.with_tokenizer(...).",
        )
        self._rollouts, self._tokenizer = rollouts, rollouts.tokenizer
        self._prompts, self._lengths = rollouts.prompt_ids.cpu(), rollouts.prompt_lengths.tolist()
        self._windows: dict[tuple[int, ...], str] = {}
        self._contexts: dict[int, tuple[int, ...]] = {}
        self._anchor: tuple[int, ...] = ()
        self._alone: dict[int, str] = {}

    def text(self, row: int, ids: Sequence[int]) -> str:
        context = self._context(row)
        return self._decode([*context, *ids])[len(self._window(context)) :]

    def spans(self, row: int, ids: Sequence[int]) -> tuple[str, list[Span]]:
        """The text, and each token's characters in it. Together they cover it.

        A special token has an empty span. Tokens that each hold part of a character share one span.
        """
        text, special = self.text(row, ids), self._special
        spans: list[Span] = []
        before, position = self._context(row), 0
        waiting: list[int] = []
        for index, token in enumerate(ids):
            spans.append((position, position))
            if token in special:
                continue
            waiting.append(index)
            group = tuple(ids[place] for place in waiting)
            piece = self._window(before + group)[len(self._window(before)) :]
            if text.startswith(piece, position):
                for place in waiting:
                    spans[place] = (position, position + len(piece))
                before, position, waiting = group if piece else before + group, position + len(piece), []
        last = [index for index, token in enumerate(ids) if token not in special][-1:]
        for place in waiting or last:
            spans[place] = (spans[place][0], len(text))
        return text, spans

    def pieces(self, row: int, ids: Sequence[int]) -> list[str]:
        """Each token's text, special ones by name. A character that several share stands under the first."""
        context, special = self._context(row), self._special
        # Most tokens read the same after any other, so one decoding of each id usually does for the whole batch.
        anchor = self._anchor = self._anchor or context
        pieces = [self._alone.get(token) or self._learn(anchor, token) for token in ids]
        whole = "".join(piece for piece, token in zip(pieces, ids, strict=True) if token not in special)
        if whole != self.text(row, ids):
            text, spans = self.spans(row, ids)
            ends = pairwise(accumulate((end for _, end in spans), max, initial=0))
            pieces = [
                name if token in special else text[start:end]
                for name, token, (start, end) in zip(pieces, ids, ends, strict=True)
            ]
        return pieces

    def _learn(self, anchor: tuple[int, ...], token: int) -> str:
        special = token in self._special
        after = self._window((*anchor, token))[len(self._window(anchor)) :]
        self._alone[token] = self._tokenizer.convert_ids_to_tokens(token) if special else after
        return self._alone[token]

    def prompt(self, row: int) -> str:
        return self._decode(self._prompts[row, : self._lengths[row]].tolist())

    @cached_property
    def _special(self) -> set[int]:
        added = {index for index, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        return added | set(self._tokenizer.all_special_ids)

    def _context(self, row: int) -> tuple[int, ...]:
        """The shortest end of the prompt that is whole characters. A chat message continues nothing."""
        if row not in self._contexts:
            prompt = self._rollouts.columns["prompt"][row] if "prompt" in self._rollouts.columns else None
            is_chat = isinstance(prompt, list | tuple) and any(isinstance(part, Mapping) for part in prompt)
            ids = () if is_chat else tuple(self._prompts[row, : self._lengths[row]].tolist())
            ends = (ids[-size:] for size in range(1, _LONGEST_CONTEXT + 1))
            self._contexts[row] = next(
                (end for end in ends if (text := self._window(end)) and "\ufffd" not in text), ()
            )
        return self._contexts[row]

    def _window(self, ids: tuple[int, ...]) -> str:
        if ids not in self._windows:
            self._windows[ids] = self._decode(list(ids))
        return self._windows[ids]

    def _decode(self, ids: list[int]) -> str:
        with blamed_on("The tokenizer cannot decode these rollouts", "Use the tokenizer of the model that wrote them."):
            return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def spell(rollouts: Rollouts) -> list[list[str]]:
    """See `Rollouts.tokens`."""
    responses = rollouts.unpad(rollouts.response_ids)
    if rollouts.tokenizer is None:
        return [[f" {token}" for token in ids] for ids in responses]
    speller = Speller(rollouts)
    return [speller.pieces(row, ids) for row, ids in enumerate(responses)]


def encode_texts(tokenizer: Any, texts: Sequence[str]) -> tuple[list[Any], tuple[tuple[str, ...], ...] | None]:
    """Each text's array of ids, and the text cut at their ends: as written, whatever the tokenizer normalises."""
    ids, spelling, fast = [], [], tokenizer.is_fast
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = list(texts[start : start + _TEXTS_AT_ONCE])
        with blamed_on("The tokenizer failed on the responses", "Use the tokenizer of the model that wrote them."):
            encoded = tokenizer(
                part, add_special_tokens=False, return_attention_mask=False, return_offsets_mapping=fast, verbose=False
            )
        ids += [array("q", row) for row in encoded["input_ids"]]  # a fifth of the memory of lists
        for text, offsets in zip(part, encoded["offset_mapping"], strict=True) if fast else ():
            cuts = [*accumulate([end for _, end in offsets[:-1]], max, initial=0), len(text)] if offsets else []
            spelling.append(tuple([sys.intern(text[begin:end]) for begin, end in pairwise(cuts)]))
    return ids, tuple(spelling) if fast else None


def number_units(rollouts: Rollouts, unit: Unit) -> Tensor:
    """[B, T]: which token, word or sentence of its response each action belongs to, counting from 0.

    It is -1 on padding, on text that the policy did not write and on special tokens. A token belongs where its first
    character that is not a space does, and tokens that share a character stay together.
    """
    mask = rollouts.action_mask
    if unit == "tokens" and rollouts.tokenizer is None:
        return (mask.cumsum(-1) - 1).where(mask, -1)
    speller, numbers = Speller(rollouts), torch.full(mask.shape, -1)
    for row, (ids, actions) in enumerate(zip(rollouts.unpad(rollouts.response_ids), rollouts.unpad(mask), strict=True)):
        text, spans = speller.spans(row, ids)
        cuts = _cuts(text, spans, unit)
        seen: dict[int, int] = {}
        found = [
            seen.setdefault(bisect_right(cuts, _first_visible(text, start, end)), len(seen))
            if act and end > start
            else -1
            for (start, end), act in zip(spans, actions, strict=True)
        ]
        numbers[row, : len(found)] = torch.tensor(found, dtype=torch.long)
    return numbers.to(mask.device)


def _cuts(text: str, spans: Sequence[Span], unit: Unit) -> list[int]:
    """Where each unit after the first begins."""
    if unit == "tokens":
        return sorted({start for start, _ in spans})
    if unit == "words":
        return [match.start() for match in _WORD.finditer(text)][1:]
    first = len(text) - len(text.lstrip())
    return [match.end() for match in SENTENCE_END.finditer(text, first) if match.end() < len(text)]


def _first_visible(text: str, start: int, end: int) -> int:
    piece = text[start:end]
    return end - len(piece.lstrip()) if piece.strip() else start
