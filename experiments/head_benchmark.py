"""Time and peak memory of the head, beside plain PyTorch, torch.compile, and TRL and Liger where installed.

    python -m experiments.head_benchmark --out head.json

Every contender computes the same clipped policy loss with an entropy bonus, and its gradient is compared with ours.
Liger has no entropy, so it does a little less.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from credit.kernels.head import backend, fused_loss, logit_stats, token_stats
from experiments.measuring import DEVICE, median_seconds, peak_mib, restart_with_tuned_allocator, write

# tokens, vocabulary, widths, dtype, repeats
SIZES = {
    "gpu": (16_384, 151_936, (896, 2048, 4096), torch.bfloat16, 10),
    "cpu": (512, 151_936, (896,), torch.float32, 7),
    "small": (64, 5000, (32,), torch.float32, 2),
}
RESPONSES = 16
Contenders = Iterator[tuple[str, Callable[[], Tensor]]]


class Problem:
    def __init__(self, count: int, vocabulary: int) -> None:
        self.tokens = torch.randint(vocabulary, (count,), device=DEVICE)
        self.advantages = torch.randn(RESPONSES, device=DEVICE).repeat_interleave(count // RESPONSES)

    def token_loss(self, logprobs: Tensor, entropy: Tensor, rows: slice = slice(None)) -> Tensor:
        ratio, advantages = (logprobs - logprobs.detach()).exp(), self.advantages[rows]
        return (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) - 0.01 * entropy) / len(
            self.tokens
        )

    def loss(self, stats: Callable[..., Any], *arguments: Any, **keywords: Any) -> Tensor:
        return self.token_loss(*stats(*arguments, **keywords)[:2]).sum()


def plain_from_logits(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.float().log_softmax(-1)
    return log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def plain_from_hidden(hidden: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return plain_from_logits(hidden @ weight.T, tokens)


def from_logits(problem: Problem, logits: Tensor) -> Contenders:
    def trl(*arguments: Tensor) -> Any:
        from trl.kernels import selective_log_softmax_and_entropy

        return selective_log_softmax_and_entropy(*arguments)

    ways = {"logit_stats": logit_stats, "pytorch": plain_from_logits}
    ways["torch.compile"] = torch.compile(plain_from_logits, dynamic=False)
    if find_spec("trl") and DEVICE == "cuda":  # this one of TRL's has no path for a CPU
        ways["trl"] = trl
    for name, stats in ways.items():
        yield name, partial(problem.loss, stats, logits, problem.tokens)


def from_hidden(problem: Problem, hidden: Tensor, weight: Tensor) -> Contenders:
    def trl() -> Tensor:
        from trl.kernels import ChunkedLogProbFunction

        # 32,768 columns a tile is what TRL's trainer passes.
        arguments = hidden, weight, None, problem.tokens, 1.0, 32_768, None, 1.0, ("entropy",)
        return problem.loss(ChunkedLogProbFunction.apply, *arguments)

    def liger() -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        tokens = problem.tokens.view(RESPONSES, -1)
        loss = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")
        advantages = problem.advantages.view(RESPONSES, -1)[:, 0]
        return loss(hidden.view(*tokens.shape, -1), weight, tokens, torch.ones_like(tokens), advantages)[0]

    inputs = hidden, weight, problem.tokens
    yield "fused_loss", lambda: fused_loss(*inputs, problem.token_loss)[0]
    if hidden.dtype == torch.bfloat16:
        yield "fused_loss, bf16 logits", lambda: fused_loss(*inputs, problem.token_loss, fp32_logits=False)[0]
    yield "token_stats", partial(problem.loss, token_stats, *inputs)
    yield "pytorch", partial(problem.loss, plain_from_hidden, *inputs)
    yield "torch.compile", partial(problem.loss, torch.compile(plain_from_hidden, dynamic=False), *inputs)
    if find_spec("trl"):
        yield "trl", trl
    if find_spec("liger_kernel"):
        yield "liger", liger


def race(contenders: Contenders, inputs: list[Tensor], repeats: int) -> dict[str, Any]:
    """The first contender is ours, and may not fail. Another's failure, such as running out of memory, is recorded."""
    results: dict[str, Any] = {}
    timed: dict[tuple[str, str], Callable[[], Any]] = {}
    ours = None
    for name, loss in contenders:

        def both(loss: Callable[[], Tensor] = loss) -> tuple[Tensor, ...]:
            return torch.autograd.grad(loss(), inputs)

        try:
            forward = torch.no_grad()(loss)
            forward()
            gradient = both()[0][:256].float().clone()
            ours = gradient if ours is None else ours
            difference = float((gradient - ours).norm() / ours.norm())
            results[name] = {"peak_mib": peak_mib(both), "gradient_difference": difference}
            timed |= {(name, "forward_ms"): forward, (name, "forward_backward_ms"): both}
        except Exception as error:
            if not results:
                raise
            results[name] = {"error": f"{type(error).__name__}: {error}"[:300]}
    # In turns, so that a drift in the machine's speed falls on all alike.
    rounds = [{key: median_seconds(work, 1) for key, work in timed.items()} for _ in range(repeats)]
    for name, figure in timed:
        results[name][figure] = 1000 * median(seconds[name, figure] for seconds in rounds)
    for name, result in results.items():
        print(f"  {name}: {result}", flush=True)
    return results


def benchmark(size: str) -> Iterator[tuple[str, Any]]:
    count, vocabulary, widths, dtype, repeats = SIZES[size]
    torch.manual_seed(0)
    problem = Problem(count, vocabulary)

    def random(*shape: int, scale: float) -> Tensor:
        return torch.randn(shape, device=DEVICE, dtype=dtype).mul_(scale).requires_grad_()

    logits = random(count, vocabulary, scale=3)
    shape = {"tokens": count, "vocabulary": vocabulary, "dtype": str(dtype), "threads": torch.get_num_threads()}
    yield "workload", shape | {"kernels": backend(logits)}
    print("from logits")
    yield "from logits", race(from_logits(problem, logits), [logits], repeats)
    del logits
    for width in widths:
        print(f"width {width}")
        hidden, weight = random(count, width, scale=1), random(vocabulary, width, scale=3 / width**0.5)
        yield f"width {width}", race(from_hidden(problem, hidden, weight), [hidden, weight], repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="gpu" if DEVICE == "cuda" else "cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    restart_with_tuned_allocator()
    torch.set_num_threads(args.threads)
    results = {}
    for name, result in benchmark(args.size):
        results[name] = result
        write(results, args.out)  # after each part, so that a time limit loses little


if __name__ == "__main__":
    main()
