"""One training step of fixed work, on our trainer and on TRL's. `step_benchmark` runs this in fresh processes.

Prompts have an exact length and no first token in common, each response is made to end at a set length, and rewards
alternate between 0 and 1, so the work does not depend on what the model samples.
"""

import json
import random
import resource
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor

import credit
from experiments.measuring import DEVICE, now

COMMON_WORDS = "the of and to in is that it for on with as was at by this from or have an they one you had".split()  # noqa: SIM905
# Random weights in the shape of a real model need no download, and do the same work.
QWEN3_SHAPES = {
    "qwen3-0.6b-shape": (151_936, 1024, 3072, 28, 16, 8, 128),
    "tiny-shape": (1000, 32, 64, 2, 4, 2, 8),
}


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: int = 2
    group: int = 8
    prompt_tokens: int = 96
    new_tokens: int = 48
    ragged: bool = False
    sparse: bool = False  # half the groups are tied, and only the top fifth of tokens by entropy trains

    def lengths(self) -> list[int]:
        spread = [max(1, self.new_tokens * (index + 1) // self.group) for index in range(self.group)]
        return (spread if self.ragged else [self.new_tokens] * self.group) * self.prompts

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert [len(ids) for ids in completion_ids] == self.lengths(), "the responses are not the workload's"
        tied = len(completion_ids) // 2 if self.sparse else 0
        return [0.0 if row < tied else float(row % 2) for row in range(len(completion_ids))]

    def texts(self, tokenizer: Any) -> list[str]:
        rng = random.Random(0)
        rows = [[first, *rng.choices(COMMON_WORDS, k=self.prompt_tokens - 1)] for first in COMMON_WORDS[: self.prompts]]
        texts = [" " + " ".join(row) for row in rows]
        assert [len(ids) for ids in tokenizer(texts)["input_ids"]] == [self.prompt_tokens] * self.prompts
        return texts

    def load(self) -> tuple[Any, Any]:
        if self.model not in QWEN3_SHAPES:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            return transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).to(
                DEVICE
            ), tokenizer
        from credit.tasks.warm_start import EOS, PAD, word_tokenizer

        names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        shape = dict(zip((*names, "num_key_value_heads", "head_dim"), QWEN3_SHAPES[self.model], strict=True))
        config = transformers.Qwen3Config(**shape, tie_word_embeddings=True, pad_token_id=0, eos_token_id=1)
        words = [PAD, EOS, *COMMON_WORDS]
        words += [f"w{index}" for index in range(config.vocab_size - len(words))]
        with torch.device(DEVICE):
            return transformers.Qwen3ForCausalLM(config), word_tokenizer(words)


def run_ours(workload: Workload, steps: int, folder: str, disable: list[str]) -> list[float]:
    """The real trainer, writing its metrics and rollouts at every step."""
    model, tokenizer = workload.load()
    stop, last = tokenizer.eos_token_id, torch.tensor(workload.lengths(), device=DEVICE) - 1

    class FixedLengths(credit.Policy):
        def choose(
            self, logits: Tensor, uniform: Tensor | None, temperature: float, position: int, rows: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            stop_logit, ends = logits[:, stop].clone(), last[rows] <= position
            logits[:, stop] = -1e4
            tokens, logprobs, entropy = super().choose(logits, uniform, temperature, position, rows)
            stop_logprobs = logprobs + stop_logit - logits.gather(1, tokens[:, None])[:, 0]
            return tokens.masked_fill(ends, stop), stop_logprobs.where(ends, logprobs), entropy

    moments = []

    class Clock(credit.Modifier):
        """Passes advantages on. The time between its updates holds all of a step, the writing of logs included."""

        def apply(self, rollouts: credit.Rollouts, so_far: credit.Credit) -> Tensor:
            return so_far.advantages

        def update(self, credit: credit.Credit) -> None:
            moments.append(now())

    credit.train(
        model=FixedLengths(model, tokenizer),
        data=workload.texts(tokenizer),
        reward=workload.reward,
        estimator=("entropy_forks" if workload.sparse else "grpo") | Clock(),
        steps=steps + 1,
        prompts_per_step=workload.prompts,
        group_size=workload.group,
        max_new_tokens=workload.new_tokens,
        disable=disable,
        out=folder,
    )
    return [later - earlier for earlier, later in pairwise(moments)]


def run_trl(workload: Workload, steps: int, folder: str, micro_batches: int) -> list[float]:
    """TRL at its fastest: no reference model, dropout, gradient checkpointing or logging."""
    import datasets
    import trl

    model, tokenizer = workload.load()
    last = torch.tensor(workload.lengths(), device=DEVICE) + workload.prompt_tokens - 1
    moments = []

    def end_on_time(input_ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, tokenizer.eos_token_id] = (last <= input_ids.shape[1]) * 2e4 - 1e4
        return scores

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            moments.append(now())

    settings = trl.GRPOConfig(
        folder,
        max_steps=steps + 1,
        num_generations=workload.group,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=workload.prompts * workload.group // micro_batches,
        gradient_accumulation_steps=micro_batches,
        top_entropy_quantile=0.2 if workload.sparse else 1.0,
        learning_rate=1e-6,
        beta=0.0,
        use_cpu=DEVICE == "cpu",
        bf16=DEVICE == "cuda",
        disable_dropout=True,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"prompt": workload.texts(tokenizer) * (steps + 1)})
    trainer = trl.GRPOTrainer(model, workload.reward, settings, data, processing_class=tokenizer, callbacks=[Clock()])
    generate, processors = model.generate, transformers.LogitsProcessorList([end_on_time])
    model.generate = lambda *args, **kwargs: generate(*args, **kwargs, logits_processor=processors)
    trainer.train()
    return [later - earlier for earlier, later in pairwise(moments)]


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        run = {"ours": run_ours, "trl": run_trl}[job.pop("side")]
        seconds = run(Workload(**job.pop("workload")), folder=scratch, **job)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resident
    print("\n" + json.dumps({"each_step": seconds, "peak_mib": round(peak / 2**20)}))
