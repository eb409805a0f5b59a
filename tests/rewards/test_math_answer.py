import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import credit
from credit import CreditError
from credit.core.tokenize import decode_completions
from credit.rewards.math_answer import math_answer
from tests.scorers import trained_tokenizer


@pytest.mark.parametrize("gold", ["12", 12, ["12"], np.array(["12"]), "['12']", '["$12$"]', "3 x 4\n#### 12"])
def test_a_gold_answer_in_any_usual_form(gold):
    assert math_answer(["So \\boxed{12}.", "So \\boxed{13}."], [gold] * 2) == [1, 0]


@pytest.mark.parametrize("gold", ["", None, float("nan"), "}{ ??", []])
def test_a_gold_answer_that_cannot_be_read_gives_none(gold):
    assert math_answer(["The answer is 5."] * 2, [gold, "5"]) == [None, 1]


def test_a_small_number_is_no_product_with_e():
    assert math_answer(["\\boxed{0.00001}"], [1e-05]) == [1]


@pytest.mark.parametrize("hard", ["14", pytest.param("9^{9^{9^{9}}}", marks=pytest.mark.slow)])
def test_another_thread_gets_the_same_verdicts_and_gives_up_on_a_tower_of_powers(hard):
    responses = ["The answer is 12.", f"\\boxed{{{hard}}}", "The answer is 13.", "12"]
    verdicts = ThreadPoolExecutor(1).submit(math_answer, responses, ["12", "12", "12", "}{ ??"]).result()
    assert verdicts == [1, 0, 0, None]


def test_a_list_of_several_gold_answers_is_ambiguous():
    with pytest.raises(CreditError, match="all of these or any one"):
        math_answer(["1"], [["1", "2"]])


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("<think>Maybe \\boxed{12}.</think> The answer is 7.", 0),
        ("<think>Maybe \\boxed{12}.</think> I do not know.", 0),
        ("<think>The answer is 12", 0),
        ("analysisThe answer is 12", 0),
        ("analysisThe answer is 12assistantfinalI do not know.", 0),
        ("analysis shows that the answer is 12", 1),
        ([{"role": "assistant", "content": "The answer is 7"}, {"role": "tool", "content": "The answer is 12"}], 0),
        ("<think>Maybe \\boxed{7}.</think> The answer is 12.", 1),
        ("The answer is **12**. It takes 3 days.", 1),
        ("The answer is **3**. It takes 12 days.", 0),
        ("The answer is <12>.", 1),
        ("<answer>12</answer> after 3 tries", 1),
    ],
)
def test_only_the_final_answer_counts(completion, reward):
    assert math_answer([completion], ["12"]) == [reward]


def test_a_thought_that_the_template_opened_must_be_closed():
    prompts = ["assistant\n<think>\n"] * 2
    assert math_answer(["The answer is 12", "Hm.</think> The answer is 12"], ["12"] * 2, prompts) == [0, 1]


def test_answer_tags_that_are_special_tokens_reach_the_reward():
    tokenizer = copy.deepcopy(trained_tokenizer("bytes"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<answer>", "</answer>", "<|end|>"]})
    ids = tokenizer("<answer>12</answer><|end|><eos>")["input_ids"]
    assert decode_completions(tokenizer, [ids]) == ["<answer>12</answer>"]


def test_a_reward_of_weight_zero_leaves_a_response_unscored(settings, tmp_path):
    def abstains(completions):
        return [None if row % 2 else 1.0 for row in range(len(completions))]

    def watches(completions):
        return [5.0] * len(completions)

    options = settings | {"reward": [abstains, watches], "reward_weights": [1, 0], "steps": 1}
    metrics = credit.train(**options, out=tmp_path).metrics[0]
    assert (metrics["reward"], metrics["unscored"]) == (1, 6)
