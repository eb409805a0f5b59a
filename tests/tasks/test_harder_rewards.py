import pytest
import torch

from credit import Policy, Rollouts, Task, estimate
from credit.tasks.warm_start import word_tokenizer
from tests.helpers import close, tiny_model
from tests.tasks.test_labelling import grade


def test_noisy_lookup_draws_new_noise_at_every_call():
    task = Task.build("noisy_lookup", decisions=2)
    torch.manual_seed(0)
    rewards = torch.tensor([grade(task, [9, 2], task.table.correct[[9, 2], 0].tolist()) for _ in range(400)])
    assert (float(rewards.mean()), float(rewards.std())) == pytest.approx((1, 0.1), abs=0.015)


def test_pass_mark_needs_more_than_half_and_its_automaton_agrees():
    task = Task.build("pass_mark", decisions=4)
    a, b, c, _ = task.table.correct[[9, 2, 30, 5], 0].tolist()
    assert [grade(task, [9, 2, 30, 5], ids) for ids in ([a, b, c, 20], [a, b, 20, 20], [a, b])] == [1, 0, 0]

    task = Task.build("pass_mark", decisions=2)
    policy = Policy(tiny_model("llama", vocab_size=len(task.vocab), eos_token_id=None), word_tokenizer(task.vocab))
    right = task.table.correct[[9, 2], 0].tolist()
    rollouts = Rollouts.from_lists([right], [1], [0], [policy.tokenizer("w9 w2 =").input_ids]).with_tokenizer(
        policy.tokenizer
    )
    first, second = policy.read(rollouts)["logprobs"][0].exp().tolist()
    credit = estimate(rollouts, "oracle(method=states, max_new_tokens=2)", policy=policy, reward=task.reward("labels"))
    close(credit.advantages, [[second - first * second, 1 - second]])


def test_long_memo_pays_for_each_answer_and_for_no_note():
    task = Task.build("long_memo", decisions=2)
    a, b = task.table.correct[[9, 2], 0].tolist()
    assert [grade(task, [9, 2], ids) for ids in ([20, 20, a, b], [a, b, a, 20], [a, b])] == [1, 0.5, 0]
