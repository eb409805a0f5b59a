import pytest
import torch

from credit import Task


def grade(task, words, ids):
    prompt = " ".join(f"w{word}" for word in words) + " ="
    (reward,) = task.reward("labels")([prompt], [ids])
    return reward


def test_lookup_rewards_the_share_of_correct_labels():
    task = Task.build("lookup", decisions=3)
    a, b, c = task.table.correct[[9, 2, 30], 0].tolist()
    assert [grade(task, [9, 2, 30], ids) for ids in ([a, b, c], [a, 20, c], [a], [])] == [1, 2 / 3, 1 / 3, 0]


def test_pivot_rewards_one_label_by_the_table_of_lookup():
    task = Task.build("pivot", decisions=3)
    a, b, c = Task.build("lookup", decisions=3).table.correct[[9, 2, 30], 0].tolist()
    assert grade(task, [9, 2, 30], [20, b, 20]) == 1
    assert grade(task, [9, 2, 30], [a, 20, c]) == 0


def test_relay_grades_each_label_given_the_one_written_before_it():
    task = Task.build("relay", decisions=3)
    correct = task.table.correct.tolist()
    first = correct[5][0]
    second = correct[1][first]
    wrong_first = (first + 1) % 8
    not_a_label = 12
    assert grade(task, [5, 1, 1], [first, second, correct[1][second]]) == 1
    assert grade(task, [5, 1, 1], [wrong_first, correct[1][wrong_first], not_a_label]) == 1 / 3
    assert grade(task, [5, 1, 1], [not_a_label, correct[1][0], not_a_label]) == 0


def test_memo_needs_every_answer_and_ignores_the_notes():
    task = Task.build("memo", decisions=3)
    notes = [12, 12, 12]
    answers = task.table.correct[[3, 4, 5], 0].tolist()
    assert grade(task, [3, 4, 5], notes + answers) == 1
    assert grade(task, [3, 4, 5], notes + answers[:2]) == 0
    assert grade(task, [3, 4, 5], notes + answers[:2] + [12]) == 0


@pytest.mark.parametrize(("name", "expected"), [("lookup", 0.4625), ("relay", 0.4625), ("memo", 0.7725**6 * 0.95)])
def test_the_teacher_is_as_flawed_as_intended(name, expected):
    task = Task.build(name)
    torch.manual_seed(0)
    ids = torch.cat([task.demonstrations() for _ in range(20)])
    prompt_length = task.decisions + 1
    prompts = [" ".join(task.vocab[token] for token in row) for row in ids[:, :prompt_length].tolist()]
    rewards = task.reward("labels")(prompts, ids[:, prompt_length:].tolist())
    assert sum(rewards) / len(rewards) == pytest.approx(expected, abs=0.025)


def test_each_start_has_its_own_table_and_pivot_shares_the_model_of_lookup():
    lookup = Task.build("lookup")
    pivot = Task.build("pivot")
    assert not torch.equal(lookup.table.correct, Task.build("lookup(start=1)").table.correct)
    assert torch.equal(lookup.table.teacher_probs, pivot.table.teacher_probs)
    prompts, _ = pivot.data()
    for prompt in prompts:
        words = [int(word.removeprefix("w")) for word in prompt.split()[:-1]]
        assert sum(word < 8 for word in words) == 1
