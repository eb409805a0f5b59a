"""A digest of code changes with the code, and with nothing else."""

import functools
import json
import subprocess
import sys

import cloudpickle
import pytest

import credit
from credit.core.digests import code_digest

DIGESTS_IN_A_WORKER = """
import json, cloudpickle, sys
from credit.core.digests import code_digest
print(json.dumps({name: code_digest(code) for name, code in cloudpickle.load(sys.stdin.buffer).items()}))
"""
NOTEBOOK = """
@credit.stage("modifier", needs=["logprobs"])
def tempered(rollouts, so_far, power: float = 1.0):
    return so_far.advantages * {weight} ** power


class Reward:
    words = ("yes", "no")

    def score(self, text):
        return {weight} * text.startswith(self.words)

    def __call__(self, completions):
        return [self.score(text) for text in completions]


def length(completions, scale):
    return [{weight} * scale * len(text) for text in completions]
"""


def notebook_code(weight):
    names = {"__name__": "__main__", "credit": credit}
    exec(NOTEBOOK.format(weight=weight), names)
    return {
        "stage": names["tempered"],
        "object": names["Reward"](),
        "method": names["Reward"]().score,
        "partial": functools.partial(names["length"], scale=0.1),
    }


def digests(definitions):
    return {name: code_digest(code) for name, code in definitions.items()}


@pytest.mark.integration
def test_a_notebooks_code_has_the_same_digest_in_a_worker():
    definitions = notebook_code(weight=2)
    command = [sys.executable, "-c", DIGESTS_IN_A_WORKER]
    worker = subprocess.run(command, input=cloudpickle.dumps(definitions), capture_output=True, check=True)
    assert json.loads(worker.stdout) == digests(definitions)


def test_a_notebooks_code_has_another_digest_only_after_an_edit():
    first = digests(notebook_code(weight=2))
    assert digests(notebook_code(weight=2)) == first
    edited = digests(notebook_code(weight=3))
    assert all(edited[name] != first[name] for name in first)
