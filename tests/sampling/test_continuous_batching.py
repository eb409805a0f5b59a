"""Waiting responses take the places of finished ones, and nothing about a sample changes."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import credit
from credit.models import packed_weights, slot_decoder
from credit.models.capabilities import linear_head, pack_limit
from credit.models.network import Network
from credit.models.precision import round_to_bf16
from credit.models.slot_decoder import padded_row_counts
from credit.sampling import decoding
from credit.training.build import set_up
from credit.training.plan import make_plan
from tests.helpers import DEVICE, PROMPTS, close
from tests.policies import policy_of


def input_shapes(policy):
    """Fills with the shape of the token ids in each pass."""
    shapes = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))
    return shapes


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
@pytest.mark.parametrize(("rows", "check_every"), [(1, 1), (3, 1), (7, 16), (64, 1)])
@pytest.mark.parametrize("options", [{}, {"stop": ["c", "d e"]}, {"branching": [2, 2]}], ids=["plain", "stop", "tree"])
def test_the_samples_are_those_of_one_static_batch(name, rows, check_every, options, monkeypatch):
    policy = policy_of(name)
    network = policy.network
    policy.network = Network(policy.model, disabled=["continuous_batching"])
    expected = policy.sample(PROMPTS[:3], 4, max_new_tokens=18, seed=2, **options)

    monkeypatch.setitem(decoding._CHECK_EVERY, DEVICE, check_every)
    policy.network = network
    policy.sample_batch = rows
    assert network.backends()["batching"] == "continuous"
    actual = policy.sample(PROMPTS[:3], 4, max_new_tokens=18, seed=2, **options)
    assert actual.response_ids.equal(expected.response_ids)
    assert actual.truncated.equal(expected.truncated)
    for signal in ("logprobs", "entropy"):
        close(actual.signals[signal], expected.signals[signal], atol=1e-4)


def test_the_cache_grows_without_losing_anything(monkeypatch):
    monkeypatch.setattr(slot_decoder, "_FIRST_RESERVE", 1)
    policy = policy_of(eos_token_id=None)
    rollouts = policy.sample([[2, 3], [4]], 2, max_new_tokens=30, seed=0)
    assert rollouts.response_lengths.max() > 16
    close(rollouts.signals["logprobs"], policy.read(rollouts)["logprobs"], atol=1e-4)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU drops rows only every few steps")
def test_each_prompt_is_read_once_and_the_batch_stays_full():
    policy = policy_of()
    policy.sample_batch = 4
    shapes = input_shapes(policy)
    prompts = [[2, 3, 4], [5, 6], [7, 8, 9, 2]]
    lengths = policy.sample(prompts, 6, max_new_tokens=30, seed=0).response_lengths.tolist()
    assert sum(rows for rows, width in shapes if width > 1) == len(prompts)

    steps = sum(width == 1 for _, width in shapes)
    static_steps = sum(max(lengths[first : first + 4]) - 1 for first in range(0, len(lengths), 4))
    assert steps <= sum(lengths) / 4 + max(lengths)  # the bound of list scheduling
    assert steps < static_steps


@pytest.mark.parametrize("most_rows", [1, 5, 64, 100, 512, 10_000])
def test_there_are_at_most_sixteen_row_counts_and_none_wastes_more_than_a_third(most_rows):
    counts = padded_row_counts(most_rows)
    assert len(counts) <= 16
    assert counts[-1] >= most_rows
    assert all(larger <= 1.5 * smaller for smaller, larger in itertools.pairwise(counts))


def test_a_run_makes_at_most_sixteen_decoding_shapes(settings, tmp_path, monkeypatch):
    shapes = set()
    decoding_step = slot_decoder.decoding_step

    def recorded_step(model, cache_name, buffers, tokens, *rest):
        shapes.add(tokens.shape)
        return decoding_step(model, cache_name, buffers, tokens, *rest)

    monkeypatch.setattr(slot_decoder, "decoding_step", recorded_step)
    sizes = {"prompts_per_step": 5, "group_size": 16, "max_new_tokens": 60, "eval_data": PROMPTS}
    run = credit.train(**settings | sizes, out=tmp_path)
    assert len(run.rollouts().response_lengths.unique()) > 16, "so rows ended at more moments than that"
    assert 4 < len(shapes) <= 16


def test_in_bf16_no_weight_is_cast_while_decoding(settings, monkeypatch):
    monkeypatch.setattr(packed_weights, "_SMALLEST_LAYER", 1)  # as a real model's head is, on a CPU

    def casts(policy, tokens):
        weights = {weight.data_ptr() for weight in policy.model.parameters() if weight.ndim == 2}
        found = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                found.append(function == torch.ops.aten._to_copy.default and args[0].data_ptr() in weights)
                return function(*args, **(kwargs or {}))

        with Recorder():
            rollouts = policy.sample(PROMPTS, 8, max_new_tokens=tokens, seed=0)
        assert rollouts.response_lengths.max() == tokens
        return sum(found)

    for lora_rank in (0, 2):
        with set_up(make_plan(None, settings | {"precision": "bf16", "lora_rank": lora_rank})) as setup:
            assert casts(setup.policy, 24) == casts(setup.policy, 16)


def test_a_model_that_cannot_says_so(caplog):
    policy = policy_of("gemma2")
    policy.network.warn_of_slow_paths()
    assert "cannot be batched continuously (it raised NotImplementedError: attention with softcap)" in caplog.text


@pytest.mark.slow
def test_a_pretrained_model_in_bf16_keeps_its_shortcuts():
    policy = credit.Policy.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    round_to_bf16(policy.model)
    assert slot_decoder.find_slots_fault(policy.model, linear_head(policy.model)) is None
    assert pack_limit(policy.model) > 0
