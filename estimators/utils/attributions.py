"""What each part of a response adds to its reward: Shapley values, LIME, prefix gains, omissions, integrated gradients.

All but integrated gradients play one game: v(S) is the reward with only the players in S kept. The prompt, special
tokens and text that the policy did not write are always kept, and a player's value is divided evenly among its tokens.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.estimators.utils.shaping import unit_means
from credit.text.units import Unit, number_units

# [coalitions, players] of true and false -> [coalitions] rewards
Value = Callable[[np.ndarray], np.ndarray]
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


@dataclass(frozen=True)
class Game:
    """Reads one signal by editing responses and scoring them again. A player that is left out is deleted, or each of
    its tokens becomes `placeholder`."""

    quantity: ClassVar[str]
    players: Unit = "tokens"
    placeholder: str | None = None

    def explain(self, value: Value, count: int, content: int) -> np.ndarray:
        """[count]: each player's value. `content` is a digest of the response, for seeding."""
        raise NotImplementedError

    def require_room(self, count: int) -> None:
        """Raise if the budget is too small for `count` players."""

    def __call__(self, reward: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        units, filler = number_units(rollouts, self.players).cpu(), self._filler(rollouts)
        counts = torch.nn.functional.pad(units + 1, (1, 0)).amax(-1).masked_fill(rollouts.rewards.isnan().cpu(), 0)
        self.require_room(int(counts.max()))
        rescore, result = reward.rescorer(rollouts), torch.zeros(units.shape)
        prompts, responses = rollouts.prompt_ids.tolist(), rollouts.unpad(rollouts.response_ids)
        for row in progress(counts.nonzero()[:, 0].tolist(), self.quantity, reward):
            ids, own = np.array(responses[row]), units[row, : len(responses[row])].numpy()

            def value(coalitions: np.ndarray, row: int = row, ids: Any = ids, own: Any = own) -> np.ndarray:
                kept = np.asarray(coalitions, dtype=bool)[:, own] | (own < 0)
                edits = [ids[keep] if filler is None else np.where(keep, ids, filler) for keep in kept]
                return np.array(rescore(row, [edit.tolist() for edit in edits]))

            content = repr((prompts[row][: rollouts.prompt_lengths[row]], responses[row])).encode()
            values = self.explain(value, int(counts[row]), int.from_bytes(hashlib.sha256(content).digest()[:8]))
            shares = values / np.bincount(own[own >= 0])
            result[row, : len(own)] = torch.from_numpy(np.where(own >= 0, shares[own], 0))
        return {self.quantity: result}

    def _filler(self, rollouts: Rollouts) -> int | None:
        if self.placeholder is None:
            return None
        require(rollouts.tokenizer is not None, f"{self.quantity}: a placeholder needs the policy's tokenizer=.")
        return one_token(rollouts.tokenizer, self.placeholder, "policy")


@dataclass(frozen=True)
class ShapleyValues(Game):
    """Exact if the budget covers all 2^n coalitions. Otherwise random orders, each walked forwards and back."""

    quantity = "shap"
    budget: int = 128
    seed: int = 0

    def require_room(self, count: int) -> None:
        _require_budget(self.quantity, self.budget, count, min(2**count, 2 * count + 1))

    def explain(self, value: Value, count: int, content: int) -> np.ndarray:
        import shap

        def masker(mask: np.ndarray, players: np.ndarray) -> np.ndarray:
            return mask[None].astype(np.float64)

        def run(explainer: Any) -> np.ndarray:
            everyone = np.ones((1, count))
            return explainer(everyone, max_evals=self.budget, batch_size=self.budget, silent=True).values[0]

        if 2**count <= self.budget:
            return run(shap.explainers.Exact(value, masker))
        # The library draws its orders from NumPy's global generator, which the reward and the caller may use too.
        outside = np.random.get_state()

        def apart(masks: np.ndarray) -> np.ndarray:
            nonlocal outside
            inside = np.random.get_state()
            np.random.set_state(outside)
            try:
                return value(masks)
            finally:
                outside = np.random.get_state()
                np.random.set_state(inside)

        try:
            seed = int(np.random.SeedSequence([self.seed, content]).generate_state(1)[0])
            return run(shap.explainers.Permutation(apart, masker, seed=seed))
        finally:
            np.random.set_state(outside)


@dataclass(frozen=True)
class LimeWeights(Game):
    """The text explainer of the lime library: the whole response, then samples that each lack 1 to n players."""

    quantity = "lime"
    budget: int = 128
    seed: int = 0
    kernel_width: float = 25.0
    ridge: float = 1.0

    def require_room(self, count: int) -> None:
        _require_budget(self.quantity, self.budget, count, count + 1)

    def explain(self, value: Value, count: int, content: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, content])
        removed = np.append(0, generator.integers(1, count + 1, self.budget - 1))
        return self.fit(generator.random((self.budget, count)).argsort(-1) >= removed[:, None], value)

    def fit(self, masks: np.ndarray, value: Value) -> np.ndarray:
        """Ridge regression, weighted by exp(-d^2 / (2 width^2)) with d = 100 (1 - sqrt(share kept))."""
        from captum._utils.models.linear_model import SkLearnRidge
        from captum.attr import LimeBase

        def samples(everyone: Tensor, **kwargs: Any) -> Iterator[Tensor]:
            yield from torch.from_numpy(masks).float().split(1)

        def closeness(everyone: Tensor, sample: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return (-((100 * (1 - sample.mean().sqrt()) / self.kernel_width) ** 2) / 2).exp()

        lime = LimeBase(
            lambda batch: torch.from_numpy(value(batch.numpy())),
            SkLearnRidge(alpha=self.ridge),
            closeness,
            samples,
            perturb_interpretable_space=True,
            from_interp_rep_transform=lambda sample, everyone, **kwargs: sample,
            to_interp_rep_transform=None,
        )
        everyone = torch.ones(1, masks.shape[1])
        return lime.attribute(everyone, n_samples=len(masks), perturbations_per_eval=len(masks))[0].double().numpy()


@dataclass(frozen=True)
class PrefixGains(Game):
    """v(the first k players) - v(the first k - 1). A causal reward model gives them all in one pass."""

    quantity = "prefix_gain"

    def __call__(self, reward: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        if self.placeholder is not None or (causal := reward.causal_model()) is None:
            return super().__call__(reward, rollouts, temperature)
        model, weight = causal
        return {self.quantity: _by_player(weight * model.prefix_gains(rollouts), rollouts, self.players)}

    def explain(self, value: Value, count: int, content: int) -> np.ndarray:
        return np.diff(value(np.tri(count + 1, count, -1, dtype=bool)))


@dataclass(frozen=True)
class Omissions(Game):
    """v(everyone) - v(everyone but one)."""

    quantity = "leave_one_out"

    def explain(self, value: Value, count: int, content: int) -> np.ndarray:
        scores = value(~np.eye(count + 1, count, -1, dtype=bool))
        return scores[0] - scores[1:]


@dataclass(frozen=True)
class GradientIntegrals:
    """Along the straight path to the response's word embeddings, from the mean embedding or that of `placeholder`."""

    quantity: ClassVar[str] = "integrated_gradients"
    players: Unit = "tokens"
    placeholder: str | None = None
    budget: int = 32

    def __call__(self, reward: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        from captum.attr import IntegratedGradients

        scorer, weight = reward.model(self.quantity)
        table = scorer.model.get_input_embeddings()
        words = torch.arange(len(table.weight), device=table.weight.device)
        if self.placeholder is not None:
            words = words[[one_token(scorer.tokenizer, self.placeholder, "reward model")]]
        start = table(words).mean(0)
        bar = progress(None, self.quantity, reward, total=int((~rollouts.rewards.isnan()).sum()))

        def score(embeddings: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
            # The ids still go in, since a causal classifier finds its last token by them.
            with table.register_forward_hook(lambda *_: embeddings):
                return scorer.scores(ids, mask)

        def measure(batch: Any) -> Tensor:
            embeddings = table(batch.ids)
            size = max(1, _BATCH_TOKENS.get(embeddings.device.type, 1024) // batch.ids.numel()) * len(batch.ids)
            integrals = IntegratedGradients(score).attribute(
                embeddings,
                start.where(batch.response[..., None], embeddings),
                additional_forward_args=(batch.ids, batch.mask),
                n_steps=self.budget,
                internal_batch_size=size,
            )
            bar.update(len(batch.ids))
            reward.count_calls(self.budget * len(batch.ids))
            return integrals.sum(-1)

        with bar:
            return {self.quantity: _by_player(weight * scorer.spread(rollouts, measure), rollouts, self.players)}


def progress(rows: Any, name: str, reward: Any, total: int | None = None) -> Any:
    """A bar that appears only if the work is long."""
    return tqdm(rows, name, total, leave=False, unit="response", delay=3, disable=not reward.progress)


def one_token(tokenizer: Any, text: str, owner: str) -> int:
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    require(len(ids) == 1, f"The placeholder {text!r} is {len(ids)} tokens for the {owner}. Choose one that is one.")
    return ids[0]


def _by_player(values: Tensor, rollouts: Rollouts, players: Unit) -> Tensor:
    return unit_means(values, number_units(rollouts, players).cpu())


def _require_budget(name: str, budget: int, count: int, needed: int) -> None:
    require(
        budget >= needed,
        f"{name} needs a budget of at least {needed} evaluations for a response of {count} players, and has {budget}. "
        f"Raise it, as in {name}(budget={needed}), or make fewer players: players=words or players=sentences.",
    )
