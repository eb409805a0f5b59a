"""Tokens' positions in their text, and moving amounts between tokenisations."""

import random
from itertools import product

import numpy as np
import pytest

from credit import CreditError, Rollouts
from credit.text.alignment import align
from credit.text.units import number_units
from tests.helpers import seeds
from tests.scorers import FAMILIES, trained_tokenizer

PARTS = [
    "great",
    "unhappy",
    " ",
    "   ",
    "\n",
    "é",
    "e\u0301",
    "naïve",
    "中文",
    "很",
    "龘",
    "😀",
    "👩‍👩‍👧",
    ".",
    " so",
    "\ufffd",
]


def random_text(rng):
    return "".join(rng.choices(PARTS, k=rng.choice([0, 1, 3, 12])))


def spelt(tokenizer, ids, prompt="The movie was"):
    rollouts = Rollouts.from_lists([ids], [0], [0], [tokenizer(prompt)["input_ids"]]).with_tokenizer(tokenizer)
    return rollouts.detokenizer().spans(0, ids)


def encoded(tokenizer, text):
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    return found["input_ids"], found["offset_mapping"]


@pytest.mark.parametrize("family", FAMILIES)
@seeds
def test_the_spans_of_any_ids_cover_their_text_in_order(family, seed):
    rng, tokenizer = random.Random(seed), trained_tokenizer(family)
    for _ in range(20):
        whole = encoded(tokenizer, random_text(rng))[0]
        for ids in (whole, whole[:-1], rng.choices(range(len(tokenizer)), k=9)):  # cut off, and mostly broken bytes
            text, spans = spelt(tokenizer, ids)
            assert len(spans) == len(ids)
            assert "".join(text[start:end] for start, end in dict.fromkeys(spans)) == text


@pytest.mark.parametrize("family", ["bytes", "metaspace"])
def test_a_response_keeps_its_first_space_and_the_bytes_of_a_character_share_it(family):
    tokenizer = trained_tokenizer(family)
    ids = [*encoded(tokenizer, " great😀.")[0], tokenizer.eos_token_id]
    text, spans = spelt(tokenizer, ids)
    assert text == " great😀."
    assert spans[-6:] == [(6, 7)] * 4 + [(7, 8), (8, 8)]


@pytest.mark.parametrize(("policy", "scorer"), list(product(FAMILIES, FAMILIES)))
@seeds
def test_alignment_keeps_the_total(policy, scorer, seed):
    rng, tokenizer = random.Random(seed), trained_tokenizer(policy)
    for _ in range(20):
        ids = [*encoded(tokenizer, random_text(rng))[0], tokenizer.eos_token_id]
        text, targets = spelt(tokenizer, ids)
        sources = encoded(trained_tokenizer(scorer), text)[1]
        amounts = [rng.random() for _ in sources]
        aligned = align(amounts, sources, targets, [True] * len(ids))
        assert aligned.sum() == pytest.approx(sum(amounts))
        assert aligned.min() > -1e-9
        assert aligned[-1] == pytest.approx(0, abs=1e-9), "the stop token spells nothing, so the total was not forced"
        actions = [rng.random() < 0.5 for _ in ids[1:]] + [True]
        masked = align(amounts, sources, targets, actions)
        assert masked.sum() == pytest.approx(sum(amounts))
        assert not masked[~np.array(actions)].any()


@seeds
def test_one_tokenisation_aligns_to_itself(seed):
    rng, tokenizer = random.Random(seed), trained_tokenizer("bytes")
    for _ in range(20):
        ids, sources = encoded(tokenizer, "a" + random_text(rng).replace("\ufffd", ""))
        amounts = [rng.gauss(0, 1) for _ in ids]
        assert align(amounts, sources, spelt(tokenizer, ids)[1], [True] * len(ids)) == pytest.approx(amounts)


def test_worked_alignments():
    assert align([7.0], [(0, 7)], [(0, 2), (2, 7)], [True, True]) == pytest.approx([2, 5])  # un + happy
    assert align([1, 2], [(0, 2), (2, 7)], [(0, 7), (7, 7)], [True, True]) == pytest.approx([3, 0])
    assert align([1, 5], [(0, 2), (2, 2)], [(0, 2), (2, 2)], [True, True]) == pytest.approx([1, 5])  # a closing token
    assert align([1, 2, 4], *[[(0, 1), (1, 2), (2, 3)]] * 2, [True, False, True]) == pytest.approx([3, 0, 4])


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("words", [" I", " don't", " know", ".", " 3", ".", "5", "!", "\n中", "文", "。", "ok"]),
        ("sentences", [" I don't know.", " 3.5!\n", "中文。", "ok"]),
    ],
)
def test_words_and_sentences(unit, expected):
    tokenizer = trained_tokenizer("bytes")
    ids = [*encoded(tokenizer, " I don't know. 3.5!\n中文。ok")[0], tokenizer.eos_token_id]
    numbers = number_units(Rollouts.from_lists([ids], [0], [0]).with_tokenizer(tokenizer), unit)[0].tolist()
    units = [
        tokenizer.decode([i for i, n in zip(ids, numbers, strict=True) if n == k]) for k in range(max(numbers) + 1)
    ]
    assert [each.strip() for each in units] == [each.strip() for each in expected]
    assert numbers[-1] == -1


def test_text_needs_a_tokenizer():
    with pytest.raises(CreditError, match="Pass tokenizer="):
        number_units(Rollouts.from_lists([[1]], [0], [0]), "words")
