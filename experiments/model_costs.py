"""What the estimators that read the policy cost, beside one plain forward pass over the same batch.

    python -m experiments.model_costs --out model_costs.json

The plain pass is the model's own, logits included, whole or a response at a time, whichever is faster. Ids are
uniform over the vocabulary, which gives THR the most distinct tokens and leaves no prefix to share but the prompt.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import credit
from experiments.measuring import DEVICE, median_seconds, peak_mib, restart_with_tuned_allocator, write

ESTIMATORS = ("thr", "thr(vocab=full)", "preplan_anchor", "abc(attention=policy)")
GROUP_SIZE = 8
PROMPT_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    restart_with_tuned_allocator()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    policy = credit.Policy.load(args.model)
    vocab_size = policy.model.config.vocab_size
    prompts = torch.randint(vocab_size, (PROMPT_TOKENS,)).expand(GROUP_SIZE, -1)
    responses = torch.randint(vocab_size, (GROUP_SIZE, args.tokens))
    rewards = [1, 0] * (GROUP_SIZE // 2)
    groups = [0] * GROUP_SIZE
    rollouts = credit.Rollouts.from_lists(list(responses), rewards, groups, list(prompts)).to(DEVICE)

    @torch.no_grad()
    def forward(batch_size: int) -> None:
        for ids in torch.cat([prompts, responses], 1).to(DEVICE).split(batch_size):
            policy.model(input_ids=ids, use_cache=False)

    plain_passes = {f"forward, {size} at a time": partial(forward, size) for size in (GROUP_SIZE, 1)}
    estimates = {name: partial(credit.estimate, rollouts, name, policy=policy) for name in ESTIMATORS}
    results = {}
    for name, work in (plain_passes | estimates).items():
        results[name] = {"mib": peak_mib(work), "seconds": median_seconds(work, args.repeats)}
    plain_seconds = min(results[name]["seconds"] for name in plain_passes)
    for name, row in results.items():
        row["forward_passes"] = row["seconds"] / plain_seconds
        print(f"{name:<24}{row['seconds']:.2f} s, {row['forward_passes']:.2f} passes, {row['mib']:.0f} MiB")
    write({"model": args.model, "tokens": args.tokens, "threads": args.threads, **results}, args.out)


if __name__ == "__main__":
    main()
