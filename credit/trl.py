"""TRL's `GRPOTrainer` with any of our estimators. It overrides private methods, so it depends on TRL's version."""

import dataclasses
import inspect
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.errors import CreditError, require, wrap_errors
from credit.core.ops import length_mask
from credit.core.origin import Origin
from credit.core.recipes import with_own_objective
from credit.core.rollouts import Rollouts
from credit.core.row_values import prompt_key, weighted_rewards
from credit.core.signals import compute_signals
from credit.core.tokenize import decode_completions
from credit.distributed import init_distributed
from credit.interop.export import with_credit
from credit.models.network import Network
from credit.policy import Policy
from credit.rewards.reward import Reward
from credit.rewards.reward_model import RewardModel
from credit.roles import Host, check_chain, load_models, start_stages
from credit.text.prompts import as_columns

with wrap_errors("credit.trl needs TRL", 'Install it: pip install "token-credit[trl]"'):
    import trl

__all__ = ["GRPOTrainer"]
TESTED_WITH = ("1.20",)
STATE = "credit_stages.safetensors"
logger = logging.getLogger("credit")

_ONE_PER_ROW = "assumes one advantage per response, and would blur the credit of its tokens"
_REPLACED = "shapes TRL's own advantages, which the estimator replaces"
_POLICY_SIGNALS = ("logprobs", "entropy", "sampler_logprobs")
_TRL = Host(
    provides=("policy", "reference", "reward"),
    trains=True,
    remedies={"critic": "It needs a critic, which TRL does not train. Use credit.train."},
    default_remedy="Pass it: models={'{role}': ...}.",
)


class _Refusal(NamedTuple):
    """When an option of `GRPOConfig` is refused, why, and what to do."""

    applies_to: Callable[[Any], bool]
    reason: str
    remedy: str


_REFUSALS = {
    "importance_sampling_level": _Refusal(lambda value: value != "token", _ONE_PER_ROW, "Use 'token'."),
    "loss_type": _Refusal(lambda value: value == "vespo", _ONE_PER_ROW, "Use another, such as 'dapo'."),
    "off_policy_mask_threshold": _Refusal(lambda value: value is not None, _ONE_PER_ROW, "Leave it out."),
    "scale_rewards": _Refusal(
        lambda value: value != "group", _REPLACED, "Leave it out, and use dr_grpo or reinforce_pp."
    ),
    "multi_objective_aggregation": _Refusal(lambda value: value != "sum_then_normalize", _REPLACED, "Leave it out."),
}


class _Scoring(NamedTuple):
    """What TRL's last scoring saw on this rank; and its `scores` for all ranks, [responses, reward functions]."""

    examples: list[dict[str, Any]]
    prompts: list[Any]
    completion_ids: list[list[int]]
    scores: Tensor


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, and these.

    Args:
        estimator: any chain that needs no critic.
        models: further ones that it reads, by role, as for `credit.estimate`: `dpo`, `reference` and so on.
        rollouts_every: keep every so many batches, with their credit, in OUTPUT_DIR/rollouts. 0 keeps none.
    """

    def __init__(
        self,
        *args: Any,
        estimator: Any = "grpo",
        models: Mapping[str, Any] | None = None,
        rollouts_every: int = 1,
        **kwargs: Any,
    ) -> None:
        if ".".join(trl.__version__.split(".")[:2]) not in TESTED_WITH:
            warnings.warn(
                f"credit.trl was tested with TRL {', '.join(TESTED_WITH)}, and this is {trl.__version__}. Check that "
                "estimator='grpo(eps=1e-4)' trains as TRL's own trainer does.",
                stacklevel=2,
            )
        require(rollouts_every >= 0, "rollouts_every must be 0 or more.")
        self.chain = Chain(estimator)
        self._rollouts_every = rollouts_every
        given_models = dict(models or {})
        _refuse_options(inspect.signature(trl.GRPOTrainer).bind(*args, **kwargs).arguments.get("args"))
        _refuse_estimator(estimator, self.chain, given_models)
        super().__init__(*args, **kwargs)

        self._ranks = init_distributed()
        self._reward_checked = False
        self._reads_policy = any(need.name in _POLICY_SIGNALS for need in self.chain.needs)
        # These come from TRL's own passes, which work on sharded weights too.
        self._signals_from_trl = set(_POLICY_SIGNALS)
        if self.beta and "reference" not in given_models:
            self._signals_from_trl.add("ref_logprobs")
        with self._evaluating():
            self._models = self._load_models(given_models)

    def _load_models(self, given: Mapping[str, Any]) -> dict[str, Any]:
        roles = self.chain.roles(_TRL.available_roles(self.chain, given), self._signals_from_trl)
        models: dict[str, Any] = {}
        roles_from_policy = {"policy", "reference", *self.chain.makes_models} - given.keys()
        if roles & roles_from_policy:
            models["policy"] = self._whole_policy()
        reference = models.get("policy") if "reference" in roles else None
        models |= load_models(given, device=self.accelerator.device, tokenizer=self._tokenizer, reference=reference)
        if "reward" in roles:
            models["reward"] = self._as_reward()
        settings = {
            "lr": self.args.learning_rate,
            "group_size": self.num_generations,
            "seed": self.args.seed,
            "steps": self.args.max_steps,
            "max_new_tokens": self.max_completion_length,
            "temperature": self.temperature,
            "gradient_checkpointing": self.args.gradient_checkpointing,
        }
        return start_stages(self.chain, roles, models, settings)

    def _whole_policy(self) -> Policy:
        """For stages that read more than TRL's passes give."""
        deepspeed = self.accelerator.state.deepspeed_plugin
        require(
            not (self.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3)),
            f"{self.chain} reads more of a model than its log-probabilities, which FSDP and ZeRO-3 rule out. Keep "
            "the weights whole, or choose another estimator. For a reference, set beta.",
        )
        policy = Policy(self.accelerator.unwrap_model(self.model), self._tokenizer)
        policy.network = Network(policy.model, "bf16" if self.args.bf16 else "fp32")
        return policy

    def _as_reward(self) -> Reward:
        sources = []
        for function, tokenizer in zip(self.reward_funcs, self.reward_processing_classes, strict=True):
            sources.append(RewardModel(function, tokenizer) if isinstance(function, torch.nn.Module) else function)
        reward = Reward(sources, self.reward_weights.tolist())
        reward.progress = not self.args.disable_tqdm
        return reward

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._scoring = _Scoring(inputs, prompts, completion_ids_list, scores)
        return scores

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        training = self.model.training
        group_size = self.num_generations if training else self.num_generations_eval
        count, width = batch["completion_ids"].shape
        rank_rows = slice(self._ranks.rank * count, (self._ranks.rank + 1) * count)

        with self._evaluating():
            share = self._as_rollouts(batch, rank_rows, group_size)
            with self._ranks.fail_together():
                share = self._compute_signals(share)
            rollouts = self._ranks.gather_rollouts(share, share.origin, share.device)
            credit = self._ranks.estimate_on_main(rollouts, self.chain, self._models)
            unscored = rollouts.action_mask & credit.outcomes.isnan()[:, None]  # TRL keeps these in its loss
            credit = dataclasses.replace(credit, loss_mask=credit.loss_mask | unscored)
            if training:
                self._save_rollouts(credit)
                with self._ranks.synced_rng():
                    self.chain.update(credit)

        batch["advantages"] = credit.advantages[rank_rows, :width]
        # completion_mask is also the attention mask, so a loss mask goes where tool output's does.
        batch["tool_mask"] = credit.loss_mask[rank_rows, :width].long()
        batch["num_items_in_batch"] = credit.loss_mask.sum()
        self._replace_logged_advantages(credit)
        return batch

    def _replace_logged_advantages(self, credit: Credit) -> None:
        """TRL has just logged its own, one per response. The mean of each response's takes their place."""
        logged = self._logs["advantages"]
        for _ in range(min(len(credit.rollouts), len(logged))):
            logged.pop()
        logged.extend((credit.advantages.sum(-1) / credit.loss_mask.sum(-1).clamp(min=1)).tolist())

    def _compute_loss(self, model: Any, inputs: Any) -> Tensor:
        # TRL cuts a micro-batch's padding from every tensor but this one.
        advantages = inputs["advantages"][:, : inputs["completion_ids"].shape[1]]
        return super()._compute_loss(model, {**inputs, "advantages": advantages})

    def _as_rollouts(self, batch: Mapping[str, Any], rank_rows: slice, group_size: int) -> Rollouts:
        """This rank's rows, with the signals that TRL can give."""
        scoring = self._scoring
        require(
            "pixel_values" not in batch or not (self._reads_policy or "policy" in self._models),
            f"{self.chain} reads the policy, which it would do without the images. Choose another estimator.",
        )
        scores = scoring.scores[rank_rows].double()
        rewards = weighted_rewards(scores, self.reward_weights.to(scores))
        rollouts = Rollouts.from_tensors(
            responses=batch["completion_ids"],
            mask=batch["completion_mask"] * batch.get("tool_mask", 1),
            rewards=rewards,
            groups=torch.arange(rank_rows.start, rank_rows.stop) // group_size,
            prompts=batch["prompt_ids"],
            prompt_mask=batch["prompt_mask"],
            temperature=self.temperature,
            **self._trl_signals(batch),
        )

        # TRL may mask a whole response, so its tokens and length are taken from the ids and not from the mask.
        lengths = torch.tensor([len(ids) for ids in scoring.completion_ids], device=scores.device)
        truncated = [ids[-1] not in self.eos_token_ids for ids in scoring.completion_ids]
        prompts = zip(rollouts.prompt_ids.cpu(), rollouts.prompt_lengths.tolist(), strict=True)
        rollouts = dataclasses.replace(
            rollouts,
            response_ids=batch["completion_ids"].where(length_mask(lengths, rollouts.action_mask.shape[1]), 0),
            response_lengths=lengths,
            truncated=torch.tensor(truncated, device=scores.device),
            prompt_keys=tuple(prompt_key(ids[:length]) for ids, length in prompts),
            origin=Origin(self._tokenizer, max_new_tokens=self.max_completion_length),
        )
        columns = {
            name: cells for name, cells in as_columns(scoring.examples).items() if name not in ("image", "images")
        }
        columns["prompt"] = scoring.prompts
        columns["completion"] = decode_completions(self._tokenizer, scoring.completion_ids)
        return rollouts.with_columns(**columns)

    def _trl_signals(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        signals = {}
        if "ref_logprobs" in self._signals_from_trl and "ref_per_token_logps" in batch:
            signals["ref_logprobs"] = batch["ref_per_token_logps"]
        if self._reads_policy:
            logprobs, entropy = self._read_policy(batch)
            signals["logprobs"] = logprobs
            signals["entropy"] = entropy
            signals["sampler_logprobs"] = batch.get("sampling_per_token_logps", logprobs)
        return {name: values.float() for name, values in signals.items() if values is not None}

    @torch.no_grad()
    def _read_policy(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        logprobs, entropy, *_ = self._get_per_token_logps_and_entropies(
            self.model,
            torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
            torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
            batch["completion_ids"].shape[1],
            self.args.per_device_train_batch_size,
            compute_entropy=True,
            sampling_mask=batch.get("sampling_mask"),
        )
        return logprobs, entropy

    def _compute_signals(self, rollouts: Rollouts) -> Rollouts:
        self.chain.check(rollouts.signals, rollouts.columns, self._models)
        reward = self._models.get("reward")
        if reward:
            reward.trainer_state = self.state
            self._check_reward_once(reward, rollouts)
        return compute_signals(rollouts, self.chain.needs, self._models)

    def _check_reward_once(self, reward: Reward, rollouts: Rollouts) -> None:
        """Warn if our way of calling the reward scores a response differently from TRL's."""
        from_trl = float(rollouts.rewards[0])
        if self._reward_checked or math.isnan(from_trl):
            return
        (rescored,) = reward.rescorer(rollouts)(0, rollouts.unpad(rollouts.response_ids)[:1])
        if not math.isclose(rescored, from_trl, rel_tol=0.02, abs_tol=0.02):
            logger.warning(
                f"Scored again for the estimator, a response earns {rescored:.3g}, where TRL gave it {from_trl:.3g}. "
                "The reward may be random, or a reward model may be shown other special tokens."
            )
        self._reward_checked = True

    def _save_rollouts(self, credit: Credit) -> None:
        batch_number = 1 + self._step // (self.args.steps_per_generation * self.num_iterations)
        every = self._rollouts_every
        if self._ranks.is_main and every and (batch_number == 1 or batch_number % every == 0):
            with_credit(credit).save(Path(self.args.output_dir, "rollouts", f"step-{batch_number:06d}.parquet"))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        state = self.chain.state_dict()
        if state and self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            save_file(
                {name: value.contiguous() for name, value in state.items()}, folder / STATE, {"format_version": "1"}
            )
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        file = None if checkpoint is None else Path(checkpoint, STATE)
        if file is not None and file.exists():
            with safe_open(file, "pt") as stored:
                require(stored.metadata()["format_version"] == "1", f"Upgrade token-credit to read {file}.")
            self.chain.load_state_dict(load_file(file), self.accelerator.device)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Without dropout. TRL reads `training` to tell its phases apart, so it must be put back."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def _refuse_options(config: Any) -> None:
    for key, refusal in _REFUSALS.items():
        if hasattr(config, key) and refusal.applies_to(getattr(config, key)):
            raise CreditError(f"GRPOConfig({key}={getattr(config, key)!r}) {refusal.reason}. {refusal.remedy}")


def _refuse_estimator(estimator: Any, chain: Chain, given: Mapping[str, Any]) -> None:
    recipes = with_own_objective(estimator) if isinstance(estimator, str) else []
    if recipes:
        raise CreditError(
            f"The recipe {recipes[0]} has its own objective, and TRL's loss would run instead. Use credit.train, or "
            "write out its chain and set the nearest options of GRPOConfig."
        )
    require(
        given.keys().isdisjoint(("policy", "reward")),
        "The policy and the reward are TRL's own arguments, model and reward_funcs. Drop them from models=.",
    )
    check_chain(_TRL, chain, given=given, signals=["sampler_logprobs"], columns=chain.needs_columns)
