"""TRL's `GRPOTrainer` with any of our estimators. It overrides private methods, so it depends on TRL's version."""

import dataclasses
import inspect
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.errors import CreditError, require, unknown, wrap_errors
from credit.core.ops import length_mask
from credit.core.origin import Origin
from credit.core.recipes import with_own_objective
from credit.core.rollouts import Rollouts
from credit.core.row_values import prompt_key
from credit.core.signals import compute_signals
from credit.core.stages import as_list
from credit.distributed import init_distributed
from credit.interop.export import with_credit
from credit.models.network import Network
from credit.policy import Policy
from credit.rewards.reward import Reward
from credit.rewards.reward_model import RewardModel
from credit.roles import load_models, require_compatible

with wrap_errors("credit.trl needs TRL", 'Install it: pip install "token-credit[trl]"'):
    import trl

__all__ = ["GRPOTrainer"]
TESTED_WITH = ("1.20",)
STATE = "credit_stages.safetensors"
logger = logging.getLogger("credit")

_ONE_A_ROW = "assumes one advantage a response, and would blur the credit of its tokens"
_REPLACED = "shapes TRL's own advantages, which the estimator replaces"
# For each option: whether a value is refused, why, and what to do.
_REFUSED: dict[str, tuple[Any, str, str]] = {
    "importance_sampling_level": (lambda value: value != "token", _ONE_A_ROW, "Use 'token'."),
    "loss_type": (lambda value: value == "vespo", _ONE_A_ROW, "Use another, such as 'dapo'."),
    "off_policy_mask_threshold": (lambda value: value is not None, _ONE_A_ROW, "Leave it out."),
    "scale_rewards": (lambda value: value != "group", _REPLACED, "Leave it out, and use dr_grpo or reinforce_pp."),
    "multi_objective_aggregation": (lambda value: value != "sum_then_normalize", _REPLACED, "Leave it out."),
}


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
        self.chain, self._rollouts_every, models = Chain(estimator), rollouts_every, dict(models or {})
        require(rollouts_every >= 0, "rollouts_every must be 0 or more.")
        _refuse_options(inspect.signature(trl.GRPOTrainer).bind(*args, **kwargs).arguments.get("args"))
        _refuse_estimator(estimator, self.chain, models)
        super().__init__(*args, **kwargs)
        self._team, self._scored = init_distributed(), tuple[Any, ...]()
        self._reward_checked = False
        with self._evaluating():
            self._models = self._load_models(models)

    def _load_models(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Log-probabilities and entropy come from TRL's own passes. Anything else needs the weights whole."""
        args, models = self.args, load_models(given, self.accelerator.device)
        self._from_trl = {"logprobs", "entropy", "sampler_logprobs"}
        self._from_trl |= {"ref_logprobs"} if self.beta and "reference" not in given else set()
        made = [role for stage in self.chain.stages for role in stage.makes_models]
        roles = self.chain.roles(["policy", "reference", "reward", *made, *given], self._from_trl)
        self._reads_policy = any(need.name in ("logprobs", "entropy", "sampler_logprobs") for need in self.chain.needs)
        if (roles & {"policy", "reference", *made}) - given.keys():
            zero = self.accelerator.state.deepspeed_plugin
            require(
                not (self.is_fsdp_enabled or (zero and zero.zero_stage == 3)),
                f"{self.chain} reads more of a model than its log-probabilities, which FSDP and ZeRO-3 rule out. Keep "
                "the weights whole, or choose another estimator. For a reference, set beta.",
            )
            policy = models["policy"] = Policy(self.accelerator.unwrap_model(self.model), self._tokenizer)
            policy.network = Network(policy.model, "bf16" if args.bf16 else "fp32")
            if "reference" in roles - given.keys():
                models["reference"] = policy.frozen_copy()
        require_compatible(models, self._tokenizer)
        if "reward" in roles:
            pairs = zip(self.reward_funcs, self.reward_processing_classes, strict=True)
            sources = [RewardModel(each, own) if isinstance(each, torch.nn.Module) else each for each, own in pairs]
            models["reward"] = Reward(sources, self.reward_weights.tolist())
            models["reward"].progress = not args.disable_tqdm
        settings = {
            "lr": args.learning_rate,
            "group_size": self.num_generations,
            "seed": args.seed,
            "steps": args.max_steps,
        }
        settings |= {
            "max_new_tokens": self.max_completion_length,
            "gradient_checkpointing": args.gradient_checkpointing,
        }
        for stage in self.chain.stages:
            with wrap_errors(f"The stage {stage.name} failed to start"):
                models |= stage.start(models, settings)
        return models

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._scored = inputs, prompts, completion_ids_list, scores
        return scores

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch, training = super()._generate_and_score_completions(inputs), self.model.training
        count, width = batch["completion_ids"].shape
        rows = slice(self._team.rank * count, (self._team.rank + 1) * count)
        with self._evaluating():
            own = self._as_rollouts(batch, rows, self.num_generations if training else self.num_generations_eval)
            whole = self._team.gather(lambda: self._supply(own), own.origin, own.device)
            credit = self._team.estimate(whole, self.chain, self._models)
            unscored = whole.action_mask & credit.outcomes.isnan()[:, None]  # TRL keeps these in its loss
            credit = dataclasses.replace(credit, loss_mask=credit.loss_mask | unscored)
            if training:
                self._learn_and_keep(credit)
        # completion_mask is also the attention mask, so a loss mask goes where tool output's does.
        batch["advantages"], batch["tool_mask"] = credit.advantages[rows, :width], credit.loss_mask[rows, :width].long()
        batch["num_items_in_batch"] = credit.loss_mask.sum()
        logged = self._logs["advantages"]
        for _ in range(min(len(whole), len(logged))):
            logged.pop()
        logged.extend((credit.advantages.sum(-1) / credit.loss_mask.sum(-1).clamp(min=1)).tolist())
        return batch

    def _compute_loss(self, model: Any, inputs: Any) -> Tensor:
        # TRL cuts a micro-batch's padding from every tensor but this one.
        advantages = inputs["advantages"][:, : inputs["completion_ids"].shape[1]]
        return super()._compute_loss(model, {**inputs, "advantages": advantages})

    def _as_rollouts(self, batch: Mapping[str, Any], rows: slice, group_size: int) -> Rollouts:
        """This process's rows, with the signals that TRL can give."""
        inputs, prompts, completions, scores = self._scored
        require(
            "pixel_values" not in batch or not (self._reads_policy or "policy" in self._models),
            f"{self.chain} reads the policy, which it would do without the images. Choose another estimator.",
        )
        scores, device = scores[rows].double(), scores.device
        rewards = (scores * self.reward_weights.to(scores)).nansum(1).masked_fill(scores.isnan().all(1), torch.nan)
        signals = {"ref_logprobs": batch.get("ref_per_token_logps")}
        if self._reads_policy:
            signals["logprobs"], signals["entropy"] = self._read_policy(batch)
            signals["sampler_logprobs"] = batch.get("sampling_per_token_logps", signals["logprobs"])
        rollouts = Rollouts.from_tensors(
            batch["completion_ids"],
            batch["completion_mask"] * batch.get("tool_mask", 1),
            rewards,
            torch.arange(rows.start, rows.stop) // group_size,
            batch["prompt_ids"],
            batch["prompt_mask"],
            temperature=self.temperature,
            **{name: each.float() for name, each in signals.items() if each is not None and name in self._from_trl},
        )
        lengths = torch.tensor(list(map(len, completions)), device=device)
        prompt_ids = zip(rollouts.prompt_ids.cpu(), rollouts.prompt_lengths.tolist(), strict=True)
        columns = {name: [row[name] for row in inputs] for name in inputs[0] if name not in ("image", "images")}
        columns = {"data_completion" if name == "completion" else name: each for name, each in columns.items()}
        columns |= {
            "prompt": prompts,
            "completion": self._tokenizer.batch_decode(completions, skip_special_tokens=True),
        }
        return dataclasses.replace(
            rollouts,
            response_ids=batch["completion_ids"].where(length_mask(lengths, rollouts.action_mask.shape[1]), 0),
            response_lengths=lengths,
            truncated=torch.tensor([ids[-1] not in self.eos_token_ids for ids in completions], device=device),
            prompt_keys=tuple(prompt_key(ids[:length]) for ids, length in prompt_ids),
            origin=Origin(self._tokenizer, max_new_tokens=self.max_completion_length),
        ).with_columns(**columns)

    @torch.no_grad()
    def _read_policy(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        options = {"compute_entropy": True, "sampling_mask": batch.get("sampling_mask")}
        size, width = self.args.per_device_train_batch_size, batch["completion_ids"].shape[1]
        return self._get_per_token_logps_and_entropies(self.model, ids, mask, width, size, **options)[:2]

    def _supply(self, rollouts: Rollouts) -> Rollouts:
        self.chain.check(rollouts.signals, rollouts.columns, self._models)
        if reward := self._models.get("reward"):
            reward.trainer_state = self.state
            if not self._reward_checked and not math.isnan(theirs := float(rollouts.rewards[0])):
                (ours,) = reward.rescorer(rollouts)(0, rollouts.unpad(rollouts.response_ids)[:1])
                if not math.isclose(ours, theirs, rel_tol=0.02, abs_tol=0.02):
                    logger.warning(
                        "Scored again for the estimator, a response earns %.3g, where TRL gave it %.3g. The reward may "
                        "be random, or a reward model may be shown other special tokens.",
                        *(ours, theirs),
                    )
                self._reward_checked = True
        return compute_signals(rollouts, self.chain.needs, self._models)

    def _learn_and_keep(self, credit: Credit) -> None:
        number = 1 + self._step // (self.args.steps_per_generation * self.num_iterations)
        if self._team.leads and self._rollouts_every and (number == 1 or number % self._rollouts_every == 0):
            with_credit(credit).save(Path(self.args.output_dir, "rollouts", f"step-{number:06d}.parquet"))
        with self._team.in_step():
            self.chain.update(credit)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (state := self.chain.state_dict()) and self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            save_file(
                {name: each.contiguous() for name, each in state.items()}, folder / STATE, {"format_version": "1"}
            )
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and (file := Path(checkpoint, STATE)).exists():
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
    for key, (refused, why, remedy) in _REFUSED.items():
        if hasattr(config, key) and refused(value := getattr(config, key)):
            raise CreditError(f"GRPOConfig({key}={value!r}) {why}. {remedy}")


def _refuse_estimator(estimator: Any, chain: Chain, given: Mapping[str, Any]) -> None:
    for name in with_own_objective(estimator) if isinstance(estimator, str) else ():
        raise CreditError(
            f"The recipe {name} has its own objective, and TRL's loss would run instead. Use credit.train, or write "
            "out its chain and set the nearest options of GRPOConfig."
        )
    at_hand = [
        "policy",
        "reference",
        "reward",
        *given,
        *(role for stage in chain.stages for role in stage.makes_models),
    ]
    roles = chain.roles(at_hand)
    require("critic" not in roles, f"{chain} needs a critic, which TRL does not train. Use credit.train.")
    for role in given.keys() - (roles - {"policy", "reward"}):
        raise unknown("model to give:", role, roles - {"policy", "reward"})
    for role in roles - set(at_hand):
        raise CreditError(f"{chain} reads a {role} model. Pass it: models={{{role!r}: ...}}.")
    columns = [column for stage in chain.stages for column in as_list(stage.needs_columns)]
    chain.check(["sampler_logprobs"], columns, at_hand)
