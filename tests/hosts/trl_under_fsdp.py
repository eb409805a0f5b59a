"""Run in two processes: each estimator under TRL, with whole weights and with FSDP 2's shards.

On a CPU, accelerate ignores its FSDP settings. So the model is sharded here, where accelerate would do it.
"""

import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch

import credit
from tests.distributed.cases import trl_trainer


def with_hint(rollouts):
    """A teacher's context: one more token before each prompt."""
    prompt_ids = torch.nn.functional.pad(rollouts.prompt_ids, (1, 0), value=5)
    return dataclasses.replace(rollouts, prompt_ids=prompt_ids, prompt_lengths=rollouts.prompt_lengths + 1)


class Hinted(credit.Modifier):
    needs = ("logprobs", credit.Signal("hinted", context=with_hint))

    def apply(self, rollouts, so_far):
        return so_far.advantages + rollouts.signals["hinted"] - rollouts.signals["logprobs"]


READ_THE_POLICY = ["thr(threshold=0.5)", "preplan_anchor", "counterfactual", "grpo" | Hinted(), "kl_penalty", "prime"]


def train_sharded(*arguments, **changes):
    import transformers
    from accelerate import Accelerator
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    create_accelerator = transformers.Trainer.create_accelerator_and_postprocess
    create_optimizer = transformers.Trainer.create_optimizer

    def with_fsdp(trainer):
        create_accelerator(trainer)
        trainer.is_fsdp_enabled = True
        patch.setitem(vars(trainer.accelerator.state), "fsdp_plugin", SimpleNamespace(fsdp_version=2))

    def shard_first(trainer, *args):
        mesh = init_device_mesh("cpu", (2,))
        for module in (*trainer.model.get_decoder().layers, trainer.model):
            fully_shard(module, mesh=mesh)
        return create_optimizer(trainer, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.Trainer, "create_accelerator_and_postprocess", with_fsdp)
        patch.setattr(transformers.Trainer, "create_optimizer", shard_first)
        patch.setattr(Accelerator, "prepare_model", lambda self, model, *_, **__: model)
        trainer = trl_trainer(*arguments, **changes)
        trainer.train()
    weight = trainer.model.get_decoder().layers[0].mlp.up_proj.weight
    assert isinstance(weight, DTensor)
    assert 2 * weight.to_local().numel() == weight.numel()
    assert not any(twin.numel() for twin in trainer._models._gathered_copy.model.parameters())


if __name__ == "__main__":
    model, folder = map(Path, sys.argv[1:])
    plain_steps = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    for number, estimator in enumerate(READ_THE_POLICY):
        trl_trainer(model, folder / f"{number}-whole", estimator, **plain_steps).train()
        train_sharded(model, folder / f"{number}-sharded", estimator, **plain_steps)
    adapter = {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")}
    train_sharded(
        model,
        folder / "lora",
        "kl_penalty | group_returns | preplan_anchor",
        options=adapter,
        bf16=True,
        learning_rate=0.05,
        max_grad_norm=0,
    )
    # Some versions of transformers turn this on by default, and accelerate refuses it on a CPU.
    trl_trainer(model, folder / "ignored", "grpo", fsdp=True, fsdp_config={"sync_module_states": False})
