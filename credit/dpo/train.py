"""`credit dpo`: trains the model whose log-ratio `dpo_reward` reads."""

import dataclasses
import hashlib
import logging
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from credit.core.errors import require, unknown
from credit.core.rollouts import Rollouts
from credit.core.settings import coerce_fields
from credit.distributed import require_single_process
from credit.dpo.full_kl import Divergence
from credit.dpo.losses import TGDPO, PairLoss, Pairs, SparsePO
from credit.dpo.pairs import best_against_worst, encode_pairs, holds_pairs, with_constants
from credit.models.implicit import ImplicitRewardModel
from credit.policy import Policy
from credit.roles import DPO_RECORD, load_models, require_compatible
from credit.text.prompts import Example
from credit.training.build import choose_device, load_examples, load_policy, load_reward, trainable, uses_chat
from credit.training.config import FORMAT_VERSION, Config, Plan, given_settings, make_plan
from credit.training.run import Run
from credit.training.run_folder import EVALUATIONS, METRICS, RunFolder, locate_run
from credit.training.setup import seed_everything

logger = logging.getLogger("credit")
# The keys of `credit train` that mean the same here.
SHARED_KEYS = (
    *("task", "model", "tokenizer", "data", "eval_data", "held_out", "prompt_column", "chat"),
    *("reward", "reward_weights", "reward_label", "group_size", "max_new_tokens", "temperature"),
    *("seed", "epochs", "lr", "weight_decay", "max_grad_norm", "lora_rank", "lora_alpha", "freeze_embeddings"),
    *("device", "precision", "micro_batch_tokens", "sample_batch", "gradient_checkpointing", "disable"),
    *("eval_prompts", "save_every", "progress"),
)


@dataclass(frozen=True)
class DPOConfig:
    """The keys of `credit dpo` beside `SHARED_KEYS`. docs/preferences.md explains each."""

    loss: str = "dpo"
    guide: str | None = None
    beta: float = 0.1
    label_smoothing: float = 0.0
    pairs_per_step: int = 16
    groups: int = 256
    steps: int | None = None

    def __post_init__(self) -> None:
        coerce_fields(self, "Bad setting")
        for key in ("beta", "pairs_per_step", "groups", "steps"):
            value = getattr(self, key)
            require(value is None or 0 < value < math.inf, f"Bad setting: {key} must be above 0, not {value}.")
        require(0 <= self.label_smoothing < 0.5, "Bad setting: label_smoothing must be from 0 to below 0.5.")
        require(
            isinstance(self.pair_loss, TGDPO) == (self.guide is not None),
            "loss=tgdpo and guide= go together. The guide is the folder of a model that credit dpo trained before.",
        )

    @property
    def pair_loss(self) -> PairLoss:
        return PairLoss.build(self.loss)


def train_dpo(
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Train a model by DPO against itself as it starts, in place if it is given as an object.

    `data` with the columns prompt, chosen and rejected gives the pairs. Otherwise the model answers the prompts, and
    each group's best response is paired with its worst. The arguments are those of `train`.
    """
    require_single_process("credit dpo")
    given = given_settings(locate_run(source, out, resume, settings), settings)
    own = DPOConfig(
        **{field.name: given.pop(field.name) for field in dataclasses.fields(DPOConfig) if field.name in given}
    )
    for key in sorted(given.keys() & vars(Config()).keys() - set(SHARED_KEYS)):
        raise unknown("setting of credit dpo:", key, [*SHARED_KEYS, *vars(own)])
    plan = make_plan(None, given | {"eval_every": 0, "rollouts_every": 0})
    require(plan.environment is None, "credit dpo compares single responses, and this task has turns. Choose another.")
    kept = {key: value for key, value in plan.settings().items() if key in (*SHARED_KEYS, *plan.task.settings())}
    with RunFolder.claim(out, f"dpo-{plan.task.name}", kept | vars(own), resume=resume) as folder:
        policy = _train(plan, own, folder, kept | vars(own))
        folder.save_model(policy)
        run = Run(folder.path, policy)
        run.write_report()
    return run


def _train(plan: Plan, own: DPOConfig, folder: RunFolder, settings: dict[str, Any]) -> Policy:
    config = plan.config
    examples, held_out = load_examples(plan)
    device, labelled = choose_device(config), holds_pairs(examples)
    require(
        not held_out or holds_pairs(held_out) == labelled, "Only one of data and eval_data holds pairs. Match them."
    )
    require(
        labelled or config.reward,
        f"The data has the columns {list(examples[0])}. Give it chosen and rejected, or a reward= to rank samples by.",
    )
    require(
        not labelled or config.reward == plan.task.presets().get("reward"),
        "The data has its own pairs, so reward= would do nothing. Drop it, or the columns chosen and rejected.",
    )
    reward = None if labelled else load_reward(plan, device)
    policy = load_policy(plan, device)
    chat, reference = uses_chat(config, policy), policy.weight_sample().tolist()
    guide, loss = load_models({"dpo": own.guide}, device)["dpo"], own.pair_loss
    require_compatible({"dpo": guide, "reference": policy}, policy.tokenizer)

    def pairs_of(part: list[Example], count: int) -> Rollouts:
        if labelled:
            return encode_pairs(part, policy, chat)
        order = np.random.default_rng(config.seed).permutation(len(part))
        lengths: dict[str, Any] = {"max_new_tokens": config.max_new_tokens, "temperature": config.temperature}
        prompts = [part[index] for index in np.resize(order, count)]
        return best_against_worst(policy.sample(prompts, config.group_size, reward, chat=chat, **lengths))

    seed_everything(config.seed, 0)
    with trainable(policy, config):
        parts = [pairs_of(examples, own.groups), *([pairs_of(held_out, len(held_out))] if held_out else [])]
        logger.info("%d pairs. Reading them with the reference.", len(parts[0]) // 2)
        parts = [with_constants(part, loss, policy, guide, chat) for part in parts]
        masks = (1 if loss.shared_mask else 2) if isinstance(loss, SparsePO) else 0
        divergence = Divergence(policy.network, policy.frozen_copy().network, masks) if loss.reads_kl else None
        content = [reference, *(part.unpad(part.response_ids) for part in parts), parts[0].prompt_keys]
        content += [guide.weight_sample().tolist()] if guide else []
        optimising = (config.lr, config.weight_decay, config.max_grad_norm, config.gradient_checkpointing)
        model = ImplicitRewardModel(policy.network, *optimising, divergence)
        _optimise(model, parts, config, own, folder, settings, hashlib.sha256(repr(content).encode()).hexdigest())
        folder.save_adapter(policy)
    name = policy.model.name_or_path or "a model object"
    record = {"format_version": FORMAT_VERSION, "beta": own.beta, "reference": name, "reference_weights": reference}
    setattr(policy.model.config, DPO_RECORD, record)
    return policy


def _optimise(
    model: ImplicitRewardModel,
    parts: list[Rollouts],
    config: Config,
    own: DPOConfig,
    folder: RunFolder,
    settings: dict[str, Any],
    fingerprint: str,
) -> None:
    pairs, device = parts[0], model.network.model.device
    count = len(pairs) // 2
    per_epoch = math.ceil(count / own.pairs_per_step)
    steps = own.steps or config.epochs * per_epoch
    done, state = folder.load_checkpoint(fingerprint)
    require(done <= steps, f"{folder.path} is at step {done} already. Raise steps to go on.")
    if state:
        model.optimizer.load_state_dict(state)
    folder.begin(settings, {"pairs": count, "device": str(device)}, done)

    def judge(batch: Rollouts, now: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The loss; and the margins by the plain log-ratio, which is what `dpo_reward` will read."""
        both = Pairs({**batch.signals, **now}, batch.action_mask, own.beta)
        return own.pair_loss.losses(both, own.label_smoothing).mean(), both.margins(both.log_ratios)

    def summary(batch: Rollouts, now: Mapping[str, Tensor]) -> dict[str, float]:
        loss, margin = judge(batch, now)
        metrics = {"loss": loss, "accuracy": (margin.sign().mean() + 1) / 2, "margin": margin.mean()}
        if "reward_mask" in now:
            metrics["masked_out"] = (now["reward_mask"] == 0)[batch.action_mask].float().mean()
        return {name: float(value) for name, value in metrics.items()}

    for step in tqdm(range(done + 1, steps + 1), initial=done, total=steps, unit="step", disable=not config.progress):
        started, (epoch, place) = time.perf_counter(), divmod(step - 1, per_epoch)
        order = torch.from_numpy(np.random.default_rng([config.seed, epoch]).permutation(count))
        batch = pairs[(2 * order.split(own.pairs_per_step)[place][:, None] + torch.arange(2)).flatten()].to(device)
        read = model.read(batch)

        def loss_of(now: Mapping[str, Tensor], batch: Rollouts = batch) -> Tensor:
            return judge(batch, now)[0]

        metrics = summary(batch, read) | model.step(batch, read, loss_of)
        folder.log(METRICS, {"step": step, **metrics, "seconds": time.perf_counter() - started})
        if step == steps or (config.save_every and step % config.save_every == 0):
            folder.save_checkpoint(step, model.optimizer.state_dict(), fingerprint)
    if dead := [row["step"] for row in folder.read_log(METRICS) if row.get("masked_out") == 1]:
        logger.warning("The mask was 0 on every token in %d steps, which taught nothing. Lower l1_reward.", len(dead))
    for held_out in (part.to(device) for part in parts[1:]):
        if all(row["step"] != steps for row in folder.read_log(EVALUATIONS)):
            results = summary(held_out, model.read(held_out))
            folder.log(EVALUATIONS, {"step": steps, "pairs": len(held_out) // 2, **results})
