import torch

from credit.estimators.utils.rng import _splitmix64


def test_the_hash_is_splitmix64():
    assert _splitmix64(torch.tensor(0)).item() % 2**64 == 0xE220A8397B1DCDAF  # its first output from the seed 0
