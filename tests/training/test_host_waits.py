"""Reading a value on the host makes it wait for a GPU. Such reads must not grow with the tokens or the groups."""

import pytest
from torch.overrides import TorchFunctionMode

from credit import Clip, Policy, estimate
from credit.models import packing
from credit.models.network import Network
from credit.sampling import decoding
from credit.training.config import Config
from credit.training.learner import Learner
from tests.helpers import batch, random_lists, tiny_model

READS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "nonzero",
    "unique",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
}


def count_reads(work):
    reads = []

    class Counter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.append(function.__name__ in READS)
            return function(*args, **(kwargs or {}))

    with Counter():
        work()
    return sum(reads)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    for table in (decoding._CHECK_EVERY, packing._PASS_OVERHEAD):
        monkeypatch.setitem(table, "cpu", table["cuda"])


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
def test_sampling_looks_once_in_sixteen_tokens(name):
    policy = Policy.load(tiny_model(name, eos_token_id=None))
    short, long = (count_reads(lambda n=n: policy.sample([[2, 3, 4], [5]], 2, max_new_tokens=n)) for n in (8, 72))
    assert long - short == 64 // 16


def test_late_looks_do_not_change_the_samples(monkeypatch):
    policy = Policy.load(tiny_model("llama"))
    late = policy.sample([[2, 3, 4], [5]], 8, max_new_tokens=40, seed=0)
    monkeypatch.setitem(decoding._CHECK_EVERY, policy.device.type, 1)
    prompt = policy.sample([[2, 3, 4], [5]], 8, max_new_tokens=40, seed=0)
    assert late.response_ids.equal(prompt.response_ids)
    assert late.action_mask.equal(prompt.action_mask)


@pytest.mark.parametrize("estimator", ["tempo | ktae | entropy_forks", "kl_penalty | gae"])
def test_estimating_and_updating_do_not_look_once_per_group(estimator):
    learner = Learner(Network(tiny_model("llama"), micro_batch_tokens=10**5), None, Clip(), Config())
    batches = [batch(**random_lists(0, groups=(6,) * count)) for count in (4, 40)]
    few, many = (count_reads(lambda r=rollouts: learner.update(estimate(r, estimator))) for rollouts in batches)
    assert 0 < many <= few + 3
