import numpy as np
import pytest
import torch

from credit.audits import cosines


def test_cosines_tell_noise_from_bias():
    generator = torch.Generator().manual_seed(0)
    truth, orthogonal = torch.eye(2, 2000)

    def noisy(mean, count, noise):
        return mean + noise * torch.randn(count, 2000, generator=generator) / 2000**0.5

    halves = noisy(truth, 2, 0.5)
    assert cosines.batch_cosines(noisy(truth, 48, 4), halves).mean() == pytest.approx(17**-0.5 / 1.06, abs=0.02)
    mean, limit = cosines.pooled_cosines(noisy(truth, 48, 4), halves)
    assert mean.high < 0.9 < 0.95 < limit.value
    mean, limit = cosines.pooled_cosines(noisy(0.6 * truth + 0.8 * orthogonal, 48, 2), halves)
    assert limit.low - 0.02 < 0.6 < limit.high + 0.02 < 0.7
    mean, limit = cosines.pooled_cosines(torch.zeros(5, 2000), halves)
    assert mean == (0, 0, 0)
    assert np.isnan(limit).all()


def test_a_sketch_keeps_the_cosine_of_long_gradients():
    first, other = torch.randn(2, 3 * cosines.SKETCH + 5, generator=torch.Generator().manual_seed(0)) + 1
    short = [cosines.sketch(gradient.chunk(3)) for gradient in (first, other)]
    assert len(short[0]) == cosines.SKETCH
    assert abs(torch.cosine_similarity(*short, 0) - torch.cosine_similarity(first, other, 0)) < 0.01
