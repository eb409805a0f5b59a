"""One training step of a model of Qwen3-1.7B's shape with random weights, at the default settings. Needs no network.

    python -m experiments.large_step --out step.json

Only the lengths are set, so that the KV cache and the micro-batches are large. Without a GPU the model is tiny.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM

import credit
from experiments.measuring import DEVICE, write
from experiments.qwen3_shapes import numbered_words, qwen3_config

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 512}


def parity(completion_ids: list[list[int]]) -> list[float]:
    return [float(sum(ids) % 2) for ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    on_gpu = DEVICE == "cuda"
    config = qwen3_config("1.7B", **({} if on_gpu else TINY))
    prompt_tokens, max_new_tokens = (256, 1024) if on_gpu else (8, 16)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config)
    prompts = torch.randint(2, config.vocab_size, (8, prompt_tokens)).tolist()

    def record(event: credit.Event) -> None:
        """Before the run is saved, which takes 26 GB and may outlast a time limit."""
        about = yaml.safe_load((event.folder / "config.yaml").read_text())["about"]
        peak_gib = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
        write({"metrics": dict(event.metrics), "peak_gib": peak_gib, "about": about}, args.out)

    with tempfile.TemporaryDirectory() as folder:
        credit.train(
            model=credit.Policy(model, numbered_words(config.vocab_size)),
            data=prompts,
            reward=parity,
            steps=1,
            max_new_tokens=max_new_tokens,
            callbacks=record,
            out=folder,
        )


if __name__ == "__main__":
    main()
