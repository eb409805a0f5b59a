"""The memory and time of the distillation loss, on 512 tokens, a vocabulary of 151,936 and width 896.

python -m experiments.distillation_memory --out distillation-memory.json
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from credit.kernels.distillation import Divergence, Head, distillation_loss
from experiments.measuring import DEVICE, median_seconds, peak_mib, write

TOKENS = 512
VOCAB_SIZE = 151_936
WIDTH = 896
CASES = {
    "reverse KL": Divergence(alpha=1),
    "Jensen-Shannon": Divergence(alpha=0.5),
    "top 100": Divergence(alpha=0.5, top_k=100),
}


def random_head(trains: bool) -> Head:
    hidden = torch.randn(TOKENS, WIDTH, device=DEVICE)
    weight = torch.randn(VOCAB_SIZE, WIDTH, device=DEVICE).mul_(0.05)
    return Head(hidden.requires_grad_(trains), weight.requires_grad_(trains))


def forward_and_backward(policy: Head, teacher: Head, divergence: Divergence) -> None:
    tokens = torch.zeros(TOKENS, dtype=torch.long, device=DEVICE)
    loss, *_ = distillation_loss(policy, teacher, tokens, lambda *outputs: outputs[-1], divergence)
    torch.autograd.grad(loss, (policy.hidden, policy.weight))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.manual_seed(0)
    policy = random_head(trains=True)
    teacher = random_head(trains=False)
    gradients_mib = (policy.hidden.nbytes + policy.weight.nbytes) / 2**20
    results = {}
    for name, divergence in CASES.items():
        work = partial(forward_and_backward, policy, teacher, divergence)
        results[name] = {"mib_beyond_gradients": peak_mib(work) - gradients_mib, "seconds": median_seconds(work, 1)}
        print(name, results[name], flush=True)
    write({"gradients_mib": gradients_mib, **results}, args.out)


if __name__ == "__main__":
    main()
