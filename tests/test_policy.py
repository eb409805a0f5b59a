"""Sampling and scoring describe one policy: the model's own."""

import math

import pytest
import torch

from credit import CreditError, Policy
from credit.models.network import Network
from credit.models.speedups import SPEEDUPS
from credit.sampling.generate import draw
from tests.helpers import (
    ARCHITECTURES,
    DEVICE,
    EOS,
    PROMPTS,
    WORDS,
    batch,
    close,
    own_forward,
    random_lists,
    tiny_model,
    tiny_tokenizer,
)


def policy_of(name="llama", **changes):
    return Policy.load(tiny_model(name, **changes), tiny_tokenizer())


def assert_follows_own_forward(policy, temperature=0.6):
    rollouts = policy.sample(PROMPTS, 4, max_new_tokens=14, temperature=temperature, seed=0)
    assert len(rollouts.response_lengths.unique()) > 1, "some rows should end early"
    with torch.no_grad():
        expected = torch.stack(own_forward(policy.model, rollouts, temperature))
    for signals in (rollouts.signals, policy.read(rollouts)):
        close(torch.stack([signals["logprobs"], signals["entropy"]]), expected, atol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_sampler_head_and_own_forward_agree(name):
    """Prompts differ in length, so learned and rotary positions both meet left padding."""
    policy = policy_of(name)
    assert_follows_own_forward(policy)
    paths = policy.network.paths()
    if name in ("gpt2", "llama", "qwen3", "gemma2", "cohere", "granite", "phi_with_bias"):
        assert (paths["head"], paths["layout"], paths["decoding"]) == ("fused", "prefix trees where cheaper", "cached")
    if name in ("alibi", "recurrent", "hybrid"):
        assert paths["layout"] == "padded rows"


def test_the_soft_cap_is_reached_in_that_test():
    model = tiny_model("gemma2")
    hidden = model.model(torch.tensor([[2, 3, 4]], device=DEVICE))[0]
    assert model.lm_head(hidden).abs().max() > model.config.final_logit_softcapping


def test_a_head_wider_than_one_block():
    policy = policy_of("phi_with_bias", vocab_size=512 * torch.get_num_threads() + 70)
    rollouts = policy.sample(PROMPTS, 2, max_new_tokens=4, seed=0)
    close(rollouts.signals["logprobs"], own_forward(policy.model, rollouts)[0])


def test_eager_attention():
    model = tiny_model("gpt2")
    model.set_attn_implementation("eager")
    assert_follows_own_forward(Policy.load(model, tiny_tokenizer()))


@pytest.mark.parametrize("change", ["distant_cap", "suppressed_token", "hook", "adapter", "ignored_setting"])
def test_the_fused_head_declines_what_it_would_compute_otherwise(change):
    model = tiny_model("llama")

    def after_forward(transform):
        model.register_forward_hook(lambda _, __, output: setattr(output, "logits", transform(output.logits)))

    if change == "distant_cap":  # today's logits are too small to show it
        after_forward(lambda logits: logits.clamp(-50, 50))
    elif change == "suppressed_token":
        after_forward(lambda logits: logits - 5 * (torch.arange(len(WORDS), device=DEVICE) == 3))
    elif change == "hook":
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    elif change == "adapter":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    else:
        model.config.logit_scale = 0.5
    policy = Policy.load(model, tiny_tokenizer())
    assert policy.network.paths()["head"] == "the model's own"
    assert_follows_own_forward(policy, 1.5)


def test_pad_and_stop_share_an_id():
    class Scripted(Policy):
        def choose(self, logits, uniform, temperature, position, rows):
            tokens = rows.new_tensor([[7, 9, EOS, EOS, EOS], [7, 7, 7, 7, 7], [7, 7, 7, 7, EOS]])[rows, position]
            return tokens, logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0], logits[:, 0]

    policy = Scripted.load(tiny_model("gpt2", pad_token_id=EOS))
    rollouts = policy.sample([[5, EOS, 6], [EOS], [4, 4]], 1, max_new_tokens=5)
    assert rollouts.action_mask.int().tolist() == [[1, 1, 1, 0, 0], [1] * 5, [1] * 5]
    assert rollouts.truncated.tolist() == [False, True, False]
    for signals in (rollouts.signals, policy.read(rollouts)):
        close(signals["logprobs"], own_forward(policy.model, rollouts)[0])


def test_samples_follow_the_plain_softmax_whatever_the_checkpoint_prefers():
    policy, count = policy_of(), 4000
    policy.model.generation_config.update(top_k=1, repetition_penalty=5.0, do_sample=True, suppress_tokens=[4])
    first = policy.sample(["a b"], count, max_new_tokens=1, seed=0).response_ids[:, 0]
    p = policy.model(torch.tensor([[2, 3]], device=DEVICE)).logits[0, -1].softmax(-1)
    errors = (first.bincount(minlength=len(p)) - count * p) / (count * p * (1 - p)).sqrt()
    assert errors.abs().max() < 4


def test_impossible_tokens_are_never_drawn():
    logits = torch.tensor([[-math.inf, 0, -math.inf, 0, -math.inf]] * 3)
    tokens, _, entropy = draw(logits, torch.tensor([0, 0.5, 1 - 2**-24]), 1.0)
    assert tokens.tolist() == [1, 3, 3]
    assert entropy.tolist() == pytest.approx([math.log(2)] * 3)


def test_greedy_is_what_generate_gives():
    policy = policy_of("gpt2")
    rollouts = policy.sample(PROMPTS, 1, greedy=True, max_new_tokens=140)  # past one reserved block of the cache
    for prompt, response in zip(PROMPTS, rollouts.unpad(rollouts.response_ids), strict=True):
        ids = torch.tensor([policy.tokenizer(prompt)["input_ids"]], device=DEVICE)
        assert policy.model.generate(ids, max_new_tokens=140, do_sample=False)[0, ids.shape[1] :].tolist() == response
    assert rollouts.truncated.any()


@pytest.mark.parametrize(
    ("name", "dropout"), [("gpt2", "attn_pdrop"), ("llama", "attention_dropout"), ("opt", "dropout")]
)
def test_dropout_never_applies(name, dropout):
    policy, rollouts = policy_of(name, **{dropout: 0.1}), batch(**random_lists(0))
    first = policy.read(rollouts)["logprobs"]
    policy.model.train()
    assert torch.equal(policy.read(rollouts)["logprobs"], first)


def test_the_sampled_ids_are_kept_though_their_text_encodes_otherwise():
    policy = policy_of()
    rollouts = policy.sample(PROMPTS, 8, max_new_tokens=12, seed=0)
    sampled = [[token for token in row if token != EOS] for row in rollouts.unpad(rollouts.response_ids)]
    assert sampled != policy.tokenizer(list(rollouts.columns["completion"]))["input_ids"]
    assert not rollouts.retokenized
    close(rollouts.signals["logprobs"], own_forward(policy.model, rollouts)[0])


@pytest.mark.parametrize("disabled", [*[(lever,) for lever in SPEEDUPS[:3]], SPEEDUPS[:3]])
def test_levers_and_batching_do_not_change_the_samples(disabled):
    policy = policy_of("gpt2")
    expected = policy.sample(PROMPTS, 4, max_new_tokens=20, seed=1)
    policy.network, policy.sample_batch = Network(policy.model, disabled=disabled), 7
    actual = policy.sample(PROMPTS, 4, max_new_tokens=20, seed=1)
    assert torch.equal(actual.response_ids, expected.response_ids)
    close(actual.signals["logprobs"], expected.signals["logprobs"])


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU drops rows only every few steps")
def test_each_prompt_is_read_once_and_finished_rows_cost_nothing():
    policy, shapes = policy_of(), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))
    rollouts = policy.sample(PROMPTS, 6, max_new_tokens=20, seed=0)
    assert shapes[0] == (5, 6)
    assert sum(shape.numel() for shape in shapes[1:]) == (rollouts.response_lengths - 1).sum()


def test_in_bf16_the_samplers_log_probabilities_are_not_the_old_ones():
    policy = policy_of()
    policy.network = Network(policy.model, "bf16")
    rollouts = policy.sample(PROMPTS, 2, max_new_tokens=6, seed=0)
    assert "logprobs" not in rollouts.signals
    close(rollouts.signals["sampler_logprobs"], policy.read(rollouts)["logprobs"], atol=0.1)


def test_half_precision_weights():
    policy = Policy.load(tiny_model("llama").bfloat16(), tiny_tokenizer())
    rollouts = policy.sample(PROMPTS, 2, max_new_tokens=6, seed=0)
    assert (policy.network.paths()["head"], policy.network.paths()["decoding"]) == ("fused", "cached")
    close(policy.read(rollouts)["logprobs"], own_forward(policy.model, rollouts)[0], atol=0.1)


def test_chat_templates_and_further_stop_tokens():
    policy = policy_of()
    with pytest.raises(CreditError, match="no chat template"):
        policy.sample(["a"], chat=True)
    policy.tokenizer.chat_template = (
        "{% for m in messages %}s {{ m.content }} {% endfor %}{{ 't' if add_generation_prompt }}"
    )
    policy.model.generation_config.eos_token_id = list(range(len(WORDS)))
    for rollouts in (policy.sample([[{"role": "user", "content": "a b"}]]), policy.sample(["a b"], chat=True)):
        assert policy.tokenizer.decode(rollouts.prompt_ids[0]) == "s a b t"
        assert rollouts.response_lengths.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (
            ["a", "b " * 200],
            "Prompt 2 .* too long: its 200 tokens and max_new_tokens=64 exceed the model's context of 256",
        ),
        (["a", ""], "Prompt 2"),
        ([" "], "no tokens"),
        ([[2, 99]], "own tokenizer"),
        ([{"question": "a"}], "no column 'prompt'"),
        ("a b", "must be a list"),
        ([], "no prompts"),
    ],
)
def test_bad_prompts(prompts, message):
    with pytest.raises(CreditError, match=message):
        policy_of().sample(prompts)


def test_an_encoder_is_refused():
    from transformers import BertConfig, BertLMHeadModel

    config = BertConfig(
        vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3
    )
    with pytest.raises(CreditError, match="see later ones"):
        Policy.load(BertLMHeadModel(config))


def test_loading(model_folder, tmp_path):
    assert Policy.load(model_folder).tokenizer.eos_token_id == EOS
    with pytest.raises(CreditError, match="Cannot load the model"):
        Policy.load(tmp_path)
    tiny_model("llama").model.save_pretrained(tmp_path)
    with pytest.raises(CreditError, match=r"no weights for .*lm_head"):
        Policy.load(tmp_path)
    with pytest.raises(CreditError, match="have prompts"):
        policy_of().read(batch([[2]], [0], [0]))


def test_the_tiny_llama_decodes_as_its_own_forward_pass_and_only_a_plain_one_takes_that_path():
    from credit.models.tiny_llama import TinyLlamaDecoder

    def decoder(policy, prompts):
        return policy.network.decoder(prompts, 4)

    model = tiny_model("llama", num_key_value_heads=4).cpu()
    policy = Policy(model)
    assert isinstance(decoder(policy, [[2, 3], [4, 5]]), TinyLlamaDecoder)
    assert not isinstance(decoder(policy, [[2, 3], [4]]), TinyLlamaDecoder)
    for changes in ({"num_key_value_heads": 2}, {"mlp_bias": True}, {"hidden_act": "gelu"}):
        other = Policy(tiny_model("llama", **{"num_key_value_heads": 4} | changes).cpu())
        assert not isinstance(decoder(other, [[2, 3]]), TinyLlamaDecoder)
    rollouts = policy.sample([[2, 3, 4], [5, 6, 7]], 16, max_new_tokens=30, seed=0)
    assert len(rollouts.response_lengths.unique()) > 3
    close(rollouts.signals["logprobs"], own_forward(model, rollouts)[0], atol=1e-4)
