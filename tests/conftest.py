import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    # One warm-start cache for this process and those that it starts, apart from the user's.
    if "CREDIT_TEST_CACHE" not in os.environ:
        os.environ["CREDIT_TEST_CACHE"] = folder = tempfile.mkdtemp(prefix="credit-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder))
    os.environ["CREDIT_CACHE"] = os.environ["CREDIT_TEST_CACHE"]


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A saved tiny Llama and its tokenizer."""
    from tests.helpers import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("model")
    tiny_model("llama").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def settings(model_folder):
    """A few quick steps on which every group has mixed rewards."""
    from tests.helpers import PROMPTS, share_of_even_ids

    return {
        "model": model_folder,
        "data": PROMPTS,
        "reward": share_of_even_ids,
        "steps": 3,
        "lr": 1e-3,
        "prompts_per_step": 3,
        "group_size": 4,
        "max_new_tokens": 8,
        "precision": "fp32",
        "progress": False,
    }
