import pytest
import torch

from credit.tasks.arithmetic_chain import WORDS, ArithmeticChain, chain_answer


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("so +1 3 next *3 4 so +2 1 then *2 2 <eos>", 1),
        ("so +1 0 so *3 0 so +2 0 so *2 2 <eos>", 1),
        ("so +1 3 so *3 4 so +2 1 so *2 3 <eos>", 0),
        ("so +1 3 so +3 4 so +2 1 so *2 2 <eos>", 0),
        ("so +1 3 <pad> *3 4 so +2 1 so *2 2 <eos>", 0),
        ("so +1 3 so *3 4 so +2 1 so *2 2 so", 0),
        ("2 <eos>", 0),
    ],
)
def test_chain_grading(response, reward):
    assert chain_answer(["2 +1 *3 +2 *2 ="], [[WORDS.index(word) for word in response.split()]]) == [reward]


@pytest.mark.parametrize("fillers", [1, 3])
def test_the_teacher_is_right_half_the_time_and_never_sees_held_out_prompts(fillers):
    torch.manual_seed(0)
    task = ArithmeticChain(fillers)
    train, held_out = task.data()
    ids = task.demonstrations(4000)
    assert len(set(train)) == 5968
    assert len(set(held_out) - set(train)) == 512
    prompts = [" ".join(WORDS[token] for token in row) for row in ids[:, :6].tolist()]
    assert set(prompts) <= set(train)
    assert len(ids[:, 6:-1:3].unique()) == fillers
    assert 0.48 < sum(chain_answer(prompts, ids[:, 6:].tolist())) / len(ids) < 0.58
