"""`credit.check_stage`: what must hold for any estimator, tried on small awkward batches."""

import copy
import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.api import estimate
from credit.core.chain import Chain
from credit.core.errors import CreditError, require
from credit.core.ops import length_mask
from credit.core.origin import Origin
from credit.core.rollouts import Rollouts
from credit.core.stages import as_list

WORDS = (" wait", " 1", " 2", " so", " but", ".", *(f" w{number}" for number in range(26)))
_LONGEST, _VECTORS = 13, {"hidden": 3, "logits": len(WORDS)}


def check_stage(
    estimator: Any,
    *,
    columns: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 8,
    device: Any = "cpu",
    **models: Any,
) -> None:
    """Raise a `CreditError` that names the first broken promise.

    The promises: padding, the pad id and the order of distinct rows change nothing; tied groups, groups of one, empty
    responses and masked gaps give finite credit; the inputs stay untouched; and a second call gives the same. Rewards
    are 0 or 1, ids are below 32, and each signal that the estimator declares is made up.

    Args:
        columns: for each column that it reads, some values to choose among.
        models: any that it needs as `needs_models`, as for `credit.estimate`.
    """
    chain = Chain(estimator)

    def run(rollouts: Rollouts, case: str) -> list[Tensor]:
        before = copy.deepcopy(rollouts)
        try:
            credit = estimate(rollouts, chain, **models)
        except CreditError as error:
            raise CreditError(f"{chain} fails on {case}: {error}") from error
        require(_same(_inputs(rollouts), _inputs(before), 0), f"{chain} changes its input. Work on a copy.")
        finite = all(each.isfinite().all() for each in credit.details.values())
        require(finite, f"{chain} gives a detail that is not finite on {case}.")
        return [credit.advantages, credit.token_rewards, credit.loss_mask]

    for rng in map(random.Random, range(seeds)):
        rollouts = _batch(chain, rng, columns or {}, models).to(device)
        plain, order = run(rollouts, "a plain batch with masked gaps"), rng.sample(range(len(rollouts)), len(rollouts))
        require(
            _same(run(rollouts, "a second call"), plain),
            f"The credit of {chain} differs on a second call. Keep state in update, and seed any random draw.",
        )
        require(
            _same(run(rollouts[order], "reordered rows"), [each[order] for each in plain]),
            f"The credit of {chain} depends on the order of the rows. Settle ties by content.",
        )
        require(
            _same(run(_padded(rollouts), "padding that holds other values"), [F.pad(each, (0, 3)) for each in plain]),
            f"The credit of {chain} depends on the padding. Mask it with action_mask.",
        )
        awkward = _batch(chain, rng, columns or {}, models, sizes=(1, 2, 7), shortest=0).to(device)
        run(awkward, "empty responses and a group of one")
        run(awkward[awkward.groups == 2], "a single group")
        run(awkward[0], "a single response")
        for reward in (0, 1):
            run(dataclasses.replace(awkward, rewards=torch.full_like(awkward.rewards, reward)), "tied groups")


def _batch(
    chain: Chain,
    rng: random.Random,
    columns: Mapping[str, Sequence[Any]],
    models: Mapping[str, Any],
    sizes: Sequence[int] = (5, 4, 6),
    shortest: int = 1,
) -> Rollouts:
    """Interleaved groups of ragged responses that share prefixes. A last token of its own makes each distinct."""
    groups = [group for group, size in enumerate(sizes) for _ in range(size)]
    rng.shuffle(groups)
    stems, responses = [rng.choices(range(6), k=_LONGEST) for _ in sizes], []
    for row, group in enumerate(groups):
        ids = (stems[group][: rng.randint(0, 9)] + rng.choices(range(6), k=_LONGEST))[: rng.randint(0, _LONGEST - 1)]
        responses.append([*ids, 6 + row] if shortest or row % 4 != 1 else [])

    def draw(name: str) -> Any:
        if name in _VECTORS:
            return [rng.gauss(0, 1) for _ in range(_VECTORS[name])]
        size = rng.choice([0.0, 0.5, 2.0, rng.random(), rng.random()])  # with ties, and certain tokens
        return -size if "logprobs" in name else size

    names = [need.name for need in chain.needs]
    for stage in chain.stages:
        names += [] if set(as_list(stage.needs_models)) <= models.keys() else as_list(stage.instead_of_models)
    masks = [[int(token > 5 or rng.random() < 0.75) for token in ids] for ids in responses]
    rewards, prompts = [rng.randint(0, 1) for _ in groups], [[2, *[3 + group] * (1 + group)] for group in groups]
    spelling = tuple(tuple(WORDS[token] for token in ids) for ids in responses)
    rollouts = Rollouts.from_lists(responses, rewards, groups, prompts, masks)
    rollouts = rollouts.with_signals(**{name: [[draw(name) for _ in ids] for ids in responses] for name in names})
    chosen = {name: rng.choices(values, k=len(groups)) for name, values in columns.items()}
    rollouts = rollouts.with_columns(**{"completion": ["".join(words) for words in spelling], **chosen})
    return dataclasses.replace(rollouts, spelling=spelling, origin=Origin(max_new_tokens=_LONGEST))


def _padded(rollouts: Rollouts) -> Rollouts:
    """Wider, with a real token as the pad id, and NaN in every signal wherever there is no action."""

    def wider(ids: Tensor, lengths: Tensor) -> Tensor:
        return F.pad(ids, (0, 3)).where(length_mask(lengths, ids.shape[1] + 3), 2)

    mask = F.pad(rollouts.action_mask, (0, 3))
    signals = {
        name: F.pad(each.movedim((0, 1), (-2, -1)), (0, 3)).where(mask, torch.nan).movedim((-2, -1), (0, 1))
        for name, each in rollouts.signals.items()
    }
    return dataclasses.replace(
        rollouts,
        prompt_ids=wider(rollouts.prompt_ids, rollouts.prompt_lengths),
        response_ids=wider(rollouts.response_ids, rollouts.response_lengths),
        action_mask=mask,
        signals=signals,
    )


def _inputs(rollouts: Rollouts) -> list[Tensor]:
    return [*(each for each in vars(rollouts).values() if isinstance(each, Tensor)), *rollouts.signals.values()]


def _same(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float = 1e-5) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.allclose(a.double(), b.double(), tolerance, tolerance, equal_nan=True) for a, b in pairs)
