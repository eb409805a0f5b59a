"""A user's stage can do, through the public protocols, all that a built-in one does."""

import inspect
from dataclasses import dataclass, field

import pytest
import torch

import credit
from credit.models.implicit import ImplicitRewardModel
from credit.rewards.reward import Reward
from tests.helpers import PROMPTS, close, share_of_even_ids
from tests.policies import policy_of


@pytest.mark.parametrize(
    ("protocol", "implementation"),
    [
        (credit.PolicyLike, credit.Policy),
        (credit.RewardLike, Reward),
        (credit.RewardModelLike, credit.RewardModel),
        (credit.TrainableModelLike, ImplicitRewardModel),
    ],
)
def test_each_promised_method_takes_its_arguments_by_the_promised_names(protocol, implementation):
    methods = {name: member for name, member in vars(protocol).items() if callable(member) and name[0] != "_"}
    assert methods
    for name, promised in methods.items():
        actual = inspect.signature(getattr(implementation, name))
        actual.bind(**dict.fromkeys(inspect.signature(promised).parameters))


def test_a_users_stage_reads_the_head_the_attention_and_the_reward():
    @credit.stage("baseline", needs_models=["policy", "reward"])
    def curious(rollouts, so_far, policy: credit.PolicyLike, reward: credit.RewardLike):
        hidden, head = policy.read_head(rollouts)
        tokens = rollouts.response_ids[rollouts.action_mask]
        logprobs = torch.zeros_like(so_far.advantages)
        logprobs[rollouts.action_mask] = head(hidden).log_softmax(-1).gather(1, tokens[:, None])[:, 0]

        attention = policy.read_attention(rollouts, lambda count: [0], lambda maps: maps.sum(-1))
        mass = torch.stack([attention[row].mean() for row in range(len(rollouts))])

        rescore = reward.rescorer(rollouts)
        again = [rescore(row, [ids])[0] for row, ids in enumerate(rollouts.unpad(rollouts.response_ids))]
        return credit.Output(logprobs, details={"mass": mass, "again": mass.new_tensor(again)})

    rollouts = policy_of().sample(PROMPTS, 2, share_of_even_ids, max_new_tokens=6, seed=0)
    result = credit.estimate(rollouts, curious)
    close(result.advantages, rollouts.signals["logprobs"], atol=1e-4)
    close(result.details["mass"], rollouts.action_mask)
    close(result.details["again"][:, 0], rollouts.rewards)


def test_what_a_users_stage_samples_and_scores_is_counted_in_the_metrics(settings, tmp_path):
    @dataclass(frozen=True)
    class Spender(credit.Modifier):
        kept: dict = field(default_factory=dict, repr=False, compare=False)
        needs_models = ("reward",)

        def start(self, models, settings):
            self.kept["frozen"] = models["policy"].frozen_copy()
            return {}

        def apply(self, rollouts, so_far, reward):
            reward.rescorer(rollouts)(0, [[2], [3], [2]])
            reward.count_calls(10)
            return so_far.advantages

        def update(self, credit):
            self.kept["frozen"].sample(["a b"], 5, max_new_tokens=1)

    run = credit.train(out=tmp_path, estimator=Spender(), **settings)
    costs = [(row["extra_samples"], row["extra_tokens"], row["reward_calls"]) for row in run.metrics]
    assert costs == [(5, 5, 12 + 2 + 10)] * 3
