import pytest
import torch

from credit.models.packing import micro_batches
from tests.helpers import batch, random_lists, seeds


def plan(rollouts, wanted=None, **changes):
    limits = {"max_tokens": 4096, "pack_limit": 4096, "hidden_size": 768} | changes
    return list(micro_batches(rollouts, rollouts.action_mask if wanted is None else wanted, **limits))


@seeds
@pytest.mark.parametrize(
    "limits", [{}, {"max_tokens": 30}, {"pack_limit": 25}, {"pack_limit": 12}, {"pack_limit": 0, "max_tokens": 50}]
)
def test_each_token_is_predicted_once_and_from_exactly_its_own_prefix(seed, limits):
    lists = random_lists(seed, gaps=True, shortest=0)
    rollouts, predicted, owners = batch(**lists), [], []
    for part in plan(rollouts, **limits):
        count, width = part.input_ids.shape
        assert count * width <= limits.get("max_tokens", 4096)
        assert part.subtree_ends is None or width <= limits.get("pack_limit", 4096)
        mask = part.model_inputs(torch.float32)["attention_mask"]
        visible = mask[:, 0] == 0 if mask.ndim == 4 else mask.new_ones(count, width, width).tril().bool()
        for source, row, position in zip(
            part.sources.tolist(), part.rows.tolist(), part.positions.tolist(), strict=True
        ):
            line, slot = divmod(source, width)
            prefix = lists["prompts"][row] + lists["responses"][row][:position]
            assert part.input_ids[line][visible[line, slot]].tolist() == prefix
            assert part.position_ids[line][visible[line, slot]].tolist() == list(range(len(prefix)))
            predicted.append([row, position])
        owners += part.rows.unique().tolist()
    assert sorted(predicted) == rollouts.action_mask.nonzero().tolist()
    assert len(owners) == len(set(owners))


def test_a_shared_prefix_is_laid_out_once_and_unwanted_tails_not_at_all():
    rollouts = batch([[4, 5, 6], [4, 7, 8, 9], [3, 3]], [0] * 3, [0] * 3, prompts=[[1, 2]] * 3)
    wanted = rollouts.action_mask.new_tensor([[1, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
    assert [part.input_ids.tolist() for part in plan(rollouts, wanted)] == [[[1, 2, 4, 5, 7]]]


def test_long_responses_to_a_short_prompt_stay_in_padded_rows():
    def packed(prompt, response):
        rollouts = batch([[row] * response for row in range(4)], [0] * 4, [0] * 4, prompts=[[1] * prompt] * 4)
        return any(part.subtree_ends is not None for part in plan(rollouts))

    assert packed(96, 48)
    assert not packed(32, 1000)


def test_the_worked_example_of_a_packed_row():
    a, b, c, d, e, last = 2, 3, 4, 5, 6, 7
    rollouts = batch([[b, c, last], [b, d, last], [e, last]], [0, 0, 0], [0, 0, 0], [[a]] * 3)
    (packed,) = micro_batches(rollouts, rollouts.action_mask, max_tokens=64, pack_limit=64, hidden_size=1024)
    assert packed.input_ids.tolist() == [[a, b, c, d, e]]
    assert packed.position_ids.tolist() == [[0, 1, 2, 2, 1]]
    assert packed.subtree_ends.tolist() == [[4, 3, 2, 3, 4]]
    assert packed.sources.tolist() == [0, 1, 2, 0, 1, 3, 0, 4]
