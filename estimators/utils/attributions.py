"""What each part of a response adds to its reward: Shapley values, LIME, prefix gains, leave-one-out and gradients.

All but integrated gradients treat a response as a cooperative game. Its players are its tokens, words or sentences,
and v(S) is the reward with only the coalition S kept. The prompt, special tokens and text that the policy did not
write are always kept, and a player's value is divided evenly among its tokens.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.errors import require
from credit.core.protocols import Rescore, RewardLike, RewardModelBatch, RewardModelLike
from credit.core.rollouts import Rollouts
from credit.estimators.utils.rescoring import progress_bar
from credit.estimators.utils.shaping import unit_means
from credit.text.units import Unit, number_units

# v: from [coalitions, players], true where a player is kept, to [coalitions] rewards
ValueFunction = Callable[[np.ndarray], np.ndarray]
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}  # in one pass of the reward model


@dataclass(frozen=True)
class _ResponseGame:
    """One response as a game.

    Attributes:
        ids: [length], its token ids.
        player_ids: [length], each token's player, or -1 for a token that is always kept.
        placeholder_id: what stands in for a token that is left out. With None, the token is deleted.
    """

    rescore: Rescore
    row: int
    ids: np.ndarray
    player_ids: np.ndarray
    placeholder_id: int | None

    def value(self, coalitions: np.ndarray) -> np.ndarray:
        kept_tokens = np.asarray(coalitions, dtype=bool)[:, self.player_ids] | (self.player_ids < 0)
        edits = []
        for kept in kept_tokens:
            edit = self.ids[kept] if self.placeholder_id is None else np.where(kept, self.ids, self.placeholder_id)
            edits.append(edit.tolist())
        return np.array(self.rescore(self.row, edits))

    def to_tokens(self, player_values: np.ndarray) -> np.ndarray:
        """[length]: each player's value, divided evenly among its tokens."""
        has_player = self.player_ids >= 0
        per_token = player_values / np.bincount(self.player_ids[has_player])
        return np.where(has_player, per_token[self.player_ids], 0)


@dataclass(frozen=True)
class CoalitionReader:
    """Reads one signal by editing responses and scoring them again.

    A player that is left out is deleted, or each of its tokens becomes `placeholder`.
    """

    quantity: ClassVar[str]
    players: Unit = "tokens"
    placeholder: str | None = None

    def explain(self, value: ValueFunction, num_players: int, content_hash: int) -> np.ndarray:
        """[num_players]: each player's value. `content_hash` is of the prompt and the response, for seeding."""
        raise NotImplementedError

    def require_budget(self, num_players: int) -> None:
        """Raise if the budget is too small for that many players."""

    def __call__(self, reward: RewardLike, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        player_ids = number_units(rollouts, self.players).cpu()
        placeholder_id = self._placeholder_id(rollouts)
        num_players = F.pad(player_ids + 1, (1, 0)).amax(-1)  # padded, since the batch may have no token
        num_players = num_players.masked_fill(rollouts.rewards.isnan().cpu(), 0)
        self.require_budget(int(num_players.max()))

        rescore = reward.rescorer(rollouts)
        padded_prompts = rollouts.prompt_ids.tolist()
        responses = rollouts.unpad(rollouts.response_ids)
        attributions = torch.zeros(player_ids.shape)
        for row in progress_bar(num_players.nonzero()[:, 0].tolist(), self.quantity, reward):
            prompt = padded_prompts[row][: rollouts.prompt_lengths[row]]
            response = responses[row]
            game = _ResponseGame(
                rescore=rescore,
                row=row,
                ids=np.array(response),
                player_ids=player_ids[row, : len(response)].numpy(),
                placeholder_id=placeholder_id,
            )
            player_values = self.explain(game.value, int(num_players[row]), _content_hash(prompt, response))
            attributions[row, : len(response)] = torch.from_numpy(game.to_tokens(player_values))
        return {self.quantity: attributions}

    def _placeholder_id(self, rollouts: Rollouts) -> int | None:
        if self.placeholder is None:
            return None
        require(rollouts.tokenizer is not None, f"{self.quantity}: a placeholder needs the policy's tokenizer=.")
        return _encode_placeholder(rollouts.tokenizer, self.placeholder, owner="policy")


@dataclass(frozen=True)
class ShapleyValues(CoalitionReader):
    """Exact if the budget covers all 2^n coalitions. Otherwise from random permutations and their reverses."""

    quantity = "shap"
    budget: int = 128
    seed: int = 0

    def require_budget(self, num_players: int) -> None:
        needed = min(2**num_players, 2 * num_players + 1)
        _require_budget(self.quantity, self.budget, num_players, needed)

    def explain(self, value: ValueFunction, num_players: int, content_hash: int) -> np.ndarray:
        import shap

        if 2**num_players <= self.budget:
            return self._run(shap.explainers.Exact(value, _shap_masker), num_players)

        # shap seeds NumPy's global generator and draws from it, and the reward and the caller may use it too.
        callers_state = np.random.get_state()

        def value_with_callers_state(coalitions: np.ndarray) -> np.ndarray:
            nonlocal callers_state
            shaps_state = np.random.get_state()
            np.random.set_state(callers_state)
            try:
                return value(coalitions)
            finally:
                callers_state = np.random.get_state()
                np.random.set_state(shaps_state)

        try:
            seed = int(np.random.SeedSequence([self.seed, content_hash]).generate_state(1)[0])
            explainer = shap.explainers.Permutation(value_with_callers_state, _shap_masker, seed=seed)
            return self._run(explainer, num_players)
        finally:
            np.random.set_state(callers_state)

    def _run(self, explainer: Any, num_players: int) -> np.ndarray:
        all_players = np.ones((1, num_players))
        return explainer(all_players, max_evals=self.budget, batch_size=self.budget, silent=True).values[0]


def _shap_masker(mask: np.ndarray, all_players: np.ndarray) -> np.ndarray:
    """Hands the coalition itself to the value function, which does the editing."""
    return mask[None].astype(np.float64)


@dataclass(frozen=True)
class LimeWeights(CoalitionReader):
    """The text explainer of the lime library: the whole response, then samples that each lack 1 to n players."""

    quantity = "lime"
    budget: int = 128
    seed: int = 0
    kernel_width: float = 25.0
    ridge: float = 1.0

    def require_budget(self, num_players: int) -> None:
        _require_budget(self.quantity, self.budget, num_players, needed=num_players + 1)

    def explain(self, value: ValueFunction, num_players: int, content_hash: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, content_hash])
        num_removed = np.append(0, generator.integers(1, num_players + 1, size=self.budget - 1))
        permutations = generator.random((self.budget, num_players)).argsort(-1)
        return self.fit(permutations >= num_removed[:, None], value)

    def fit(self, coalitions: np.ndarray, value: ValueFunction) -> np.ndarray:
        """Ridge regression, weighted by exp(-d^2 / (2 width^2)) with d = 100 (1 - sqrt(share kept))."""
        from captum._utils.models.linear_model import SkLearnRidge
        from captum.attr import LimeBase

        def score(batch: Tensor) -> Tensor:
            return torch.from_numpy(value(batch.numpy()))

        def similarity(all_players: Tensor, coalition: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            distance = 100 * (1 - coalition.mean().sqrt())
            return (-((distance / self.kernel_width) ** 2) / 2).exp()

        def samples(all_players: Tensor, **kwargs: Any) -> Iterator[Tensor]:
            yield from torch.from_numpy(coalitions).float().split(1)

        lime = LimeBase(
            forward_func=score,
            interpretable_model=SkLearnRidge(alpha=self.ridge),
            similarity_func=similarity,
            perturb_func=samples,
            perturb_interpretable_space=True,
            from_interp_rep_transform=lambda coalition, all_players, **kwargs: coalition,
            to_interp_rep_transform=None,
        )
        num_samples, num_players = coalitions.shape
        weights = lime.attribute(torch.ones(1, num_players), n_samples=num_samples, perturbations_per_eval=num_samples)
        return weights[0].double().numpy()


@dataclass(frozen=True)
class PrefixGains(CoalitionReader):
    """v(the first k players) - v(the first k - 1). A causal reward model gives them all in one pass."""

    quantity = "prefix_gain"

    def __call__(self, reward: RewardLike, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        causal = reward.causal_model() if self.placeholder is None else None
        if causal is None:
            return super().__call__(reward, rollouts, temperature)
        reward_model, weight = causal
        gains = weight * reward_model.prefix_gains(rollouts)
        return {self.quantity: _average_within_players(gains, rollouts, self.players)}

    def explain(self, value: ValueFunction, num_players: int, content_hash: int) -> np.ndarray:
        prefixes = np.tri(num_players + 1, num_players, k=-1, dtype=bool)  # row k keeps the first k players
        return np.diff(value(prefixes))


@dataclass(frozen=True)
class LeaveOneOutValues(CoalitionReader):
    """v(all players) - v(all but one)."""

    quantity = "leave_one_out"

    def explain(self, value: ValueFunction, num_players: int, content_hash: int) -> np.ndarray:
        coalitions = ~np.eye(num_players + 1, num_players, k=-1, dtype=bool)  # row 0 keeps all; row k + 1 lacks k
        scores = value(coalitions)
        return scores[0] - scores[1:]


@dataclass(frozen=True)
class GradientIntegrals:
    """Along the straight path to the response's input embeddings, from the mean embedding or that of `placeholder`."""

    quantity: ClassVar[str] = "integrated_gradients"
    players: Unit = "tokens"
    placeholder: str | None = None
    budget: int = 32

    def __call__(self, reward: RewardLike, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        reward_model, weight = reward.model(self.quantity)
        baseline = self._baseline_embedding(reward_model)
        num_scored = int((~rollouts.rewards.isnan()).sum())
        bar = progress_bar(None, self.quantity, reward, total=num_scored)

        def measure(batch: RewardModelBatch) -> Tensor:
            integrals = self._integrate(reward_model, batch, baseline)
            bar.update(len(batch.ids))
            reward.count_calls(self.budget * len(batch.ids))
            return integrals

        with bar:
            attributions = weight * reward_model.spread(rollouts, measure)
        return {self.quantity: _average_within_players(attributions, rollouts, self.players)}

    def _baseline_embedding(self, reward_model: RewardModelLike) -> Tensor:
        """[d]: where the path starts."""
        embedding = reward_model.model.get_input_embeddings()
        ids = torch.arange(len(embedding.weight), device=embedding.weight.device)
        if self.placeholder is not None:
            ids = ids[[_encode_placeholder(reward_model.tokenizer, self.placeholder, owner="reward model")]]
        return embedding(ids).mean(0)

    def _integrate(self, reward_model: RewardModelLike, batch: RewardModelBatch, baseline: Tensor) -> Tensor:
        """[rows, L]: the integrated gradient of each of the reward model's tokens. Only the response's move."""
        from captum.attr import IntegratedGradients

        embeddings = reward_model.model.get_input_embeddings()(batch.ids)
        batch_tokens = _BATCH_TOKENS.get(embeddings.device.type, _BATCH_TOKENS["cpu"])
        steps_per_pass = max(1, batch_tokens // batch.ids.numel())
        integrals = IntegratedGradients(partial(_score_embeddings, reward_model)).attribute(
            embeddings,
            baselines=baseline.where(batch.response[..., None], embeddings),
            additional_forward_args=(batch.ids, batch.mask),
            n_steps=self.budget,
            internal_batch_size=steps_per_pass * len(batch.ids),
        )
        return integrals.sum(-1)


def _score_embeddings(reward_model: RewardModelLike, embeddings: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    # The ids still go in, since a causal classifier finds its last token by them.
    with reward_model.model.get_input_embeddings().register_forward_hook(lambda *_: embeddings):
        return reward_model.scores(ids, mask)


def _content_hash(prompt: list[int], response: list[int]) -> int:
    digest = hashlib.sha256(repr((prompt, response)).encode()).digest()
    return int.from_bytes(digest[:8])


def _encode_placeholder(tokenizer: Any, text: str, owner: str) -> int:
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    require(len(ids) == 1, f"The placeholder {text!r} is {len(ids)} tokens for the {owner}. Choose one that is one.")
    return ids[0]


def _average_within_players(values: Tensor, rollouts: Rollouts, players: Unit) -> Tensor:
    return unit_means(values, number_units(rollouts, players).cpu())


def _require_budget(name: str, budget: int, num_players: int, needed: int) -> None:
    require(
        budget >= needed,
        f"{name} needs a budget of at least {needed} evaluations for a response of {num_players} players, and has "
        f"{budget}. Raise it, as in {name}(budget={needed}), or make fewer players: players=words or "
        "players=sentences.",
    )
