"""The distillation loss against the authors' values, and against plain autograd over whole logits."""

import math

import pytest
import torch

from credit import Objective, Tokens
from credit.kernels import head, tiles
from credit.kernels.distillation import Divergence, Head, distillation_loss
from tests.helpers import DEVICE, close, reference_cases

DIVERGENCES = [
    Divergence(0),
    Divergence(1),
    Divergence(0.3),
    Divergence(0.5, top_k=5),
    Divergence(0, top_k=5, top_k_of="teacher", tail=False),
    Divergence(1, sampled=True),
]


def flat(rows, dtype=torch.float32):
    return torch.tensor([value for row in rows for value in row], dtype=dtype, device=DEVICE)


@reference_cases("loss_distill")
def test_it_matches_the_reference(case):
    inputs = case["inputs"]
    objective = Objective.build("distill", **case["params"])
    logits = flat(inputs["logits"]).requires_grad_()
    identity = torch.eye(logits.shape[1], device=DEVICE)
    old_logprobs = flat(inputs["old_logprobs"])
    counted = flat([[flag] * len(ids) for flag, ids in zip(inputs["has_context"], inputs["responses"], strict=True)])

    def token_loss(logprobs, entropy, rows, divergences):
        tokens = Tokens(logprobs, entropy, old_logprobs[rows], 0 * counted[rows], counted[rows].long(), {}, divergences)
        return objective.token_loss(tokens) * counted[rows] / counted.sum()

    teacher = Head(flat(inputs["teacher_logits"]), identity)
    responses = flat(inputs["responses"], torch.long)
    loss, *_ = distillation_loss(Head(logits, identity), teacher, responses, token_loss, objective.divergence())
    loss.backward()
    assert loss.item() == pytest.approx(case["expected"]["loss"], abs=case["atol"])
    close(logits.grad, flat(case["expected"]["grad_logits"]), atol=case["atol"])


def random_head(seed, width, vocab_size, **shaping):
    generator = torch.Generator().manual_seed(seed)
    tensors = [
        torch.randn(shape, generator=generator).to(DEVICE) for shape in ((7, width), (vocab_size, width), vocab_size)
    ]
    return Head(*(tensor.requires_grad_() for tensor in tensors), **shaping)


def plain_logprobs(model, temperature):
    logits = model.scale * (model.hidden.double() @ model.weight.double().T + model.bias.double())
    capped = model.softcap * (logits / model.softcap).tanh() if model.softcap else logits
    return (capped / temperature).log_softmax(-1)


def plain_divergences(log_p, log_q, tokens, divergence):
    if divergence.sampled:
        log_p, log_q = (each.gather(1, tokens[:, None])[:, 0] for each in (log_p, log_q))
        return (log_p - log_q).detach() * log_p
    p, q = log_p.exp(), log_q.exp()
    if divergence.top_k:
        ids = (p if divergence.top_k_of == "policy" else q).topk(divergence.top_k).indices
        p, q = (each.gather(1, ids) for each in (p, q))
        if divergence.tail:
            p, q = (torch.cat([each, 1 - each.sum(-1, keepdim=True)], 1) for each in (p, q))
        p, q = (each / each.sum(-1, keepdim=True) for each in (p, q))

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    alpha = divergence.alpha
    mixture = alpha * q + (1 - alpha) * p
    return kl(q, p) if alpha == 0 else kl(p, q) if alpha == 1 else alpha * kl(q, mixture) + (1 - alpha) * kl(p, mixture)


@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
@pytest.mark.parametrize("shaping", [{}, {"scale": 0.5, "softcap": 3.0}], ids=["plain", "capped"])
def test_with_a_policy_loss_beside_it_in_several_tiles(divergence, shaping, monkeypatch):
    monkeypatch.setitem(tiles._TILE_ELEMENTS, DEVICE, 2 * 3 * 300)
    policy = random_head(0, 4, 300, **shaping)
    teacher = random_head(1, 6, 300, scale=0.7, softcap=4.0 if not shaping else None)
    tokens = torch.arange(7, device=DEVICE) * 40
    weights = torch.linspace(-1, 2, 7, device=DEVICE)

    def token_loss(logprobs, entropy, rows, divergences):
        return weights[rows] * divergences + 0.3 * logprobs - 0.1 * entropy

    loss, _, _, divergences = distillation_loss(policy, teacher, tokens, token_loss, divergence, 0.8)
    gradients = torch.autograd.grad(2 * loss, [*policy[:3], *teacher[:3]], allow_unused=True)
    assert gradients[3:] == (None, None, None)

    log_p = plain_logprobs(policy, 0.8)
    expected = plain_divergences(log_p, plain_logprobs(teacher, 0.8).detach(), tokens, divergence)
    entropy = -(log_p.exp() * log_p).sum(-1)
    expected_loss = token_loss(log_p.gather(1, tokens[:, None])[:, 0], entropy, slice(None), expected).sum()
    close(divergences, expected, atol=1e-4, rtol=1e-4)
    for actual, wanted in zip(gradients, torch.autograd.grad(2 * expected_loss, policy[:3]), strict=False):
        close(actual, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("divergence", DIVERGENCES[:5], ids=str)
def test_a_model_is_no_distance_from_itself_even_with_impossible_ids(divergence):
    policy = random_head(0, 4, 300)
    policy.bias.data[10:298] = -math.inf
    tokens = torch.zeros(7, dtype=torch.long, device=DEVICE)
    loss, _, _, divergences = distillation_loss(policy, policy, tokens, lambda *outputs: outputs[-1], divergence)
    assert divergences.abs().max() < 1e-5
    assert torch.autograd.grad(loss, policy.hidden)[0].abs().max() < 1e-4


@pytest.mark.skipif(head.backend(torch.zeros(1, device=DEVICE)) != "triton", reason="test_triton_rows.py runs it")
def test_the_check_at_start_up_passes_the_kernel_and_sees_a_wrong_one(monkeypatch):
    from credit.kernels import self_check, triton_divergence

    assert self_check.find_divergence_fault(300, 0.5, torch.device(DEVICE)) is None
    monkeypatch.setattr(triton_divergence, "gradient", lambda *_: None)
    assert "differs" in self_check.find_divergence_fault(300, 0.5, torch.device(DEVICE))
