"""Tiny models for the synthetic tasks: taught from demonstrations once, then loaded from a cache."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from credit.core.errors import wrap_errors
from credit.core.files import atomic
from credit.models.loading import quietly

PAD, EOS = "<pad>", "<eos>"
logger = logging.getLogger("credit")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "token-credit"
    return Path(os.environ.get("CREDIT_CACHE") or default)


def warm_start(
    key: str,
    words: Sequence[str],
    demonstrate: Callable[[], Tensor],
    prompt_length: int,
    steps: int,
    seed: int = 0,
    window: int | None = None,
) -> Path:
    """The folder of a two-layer Llama that has imitated `steps` batches from `demonstrate`. `key` names the recipe.

    With `window`, it has one layer, which sees that many tokens.
    """

    def loss(model: Any) -> Tensor:
        ids = demonstrate()
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[:, prompt_length - 1 :]
        return F.cross_entropy(logits.flatten(0, 1), ids[:, prompt_length:].flatten())

    return _cached(key, words, lambda: _fit(_tiny_llama(words, 2 * prompt_length, window), loss, steps, 3e-3), seed)


def tiny_reward_model(
    key: str, words: Sequence[str], policy: Path, judged: Callable[[], tuple[Tensor, Tensor]], steps: int
) -> Path:
    """The folder of a classifier on the trunk of `policy`, which tells whether a text has no wrong word.

    `judged` gives padded texts and their corrections. The score is taught at the last position only, as a real reward
    model's is. A second head, then thrown away, learns each correction and whether all is well so far: without it the
    score stays near chance.
    """
    from transformers import AutoModelForCausalLM, LlamaForSequenceClassification

    def loss(parts: Any) -> Tensor:
        (model, tutor), (ids, corrected) = parts, judged()
        hidden, well = model.model(input_ids=ids, use_cache=False)[0], (ids == corrected).cumprod(-1)
        last = hidden[torch.arange(len(ids)), (ids != words.index(PAD)).sum(-1) - 1]
        corrections, verdicts = tutor(hidden).flatten(0, 1).split([len(words), 2], -1)
        lessons = F.cross_entropy(corrections, corrected.flatten()) + F.cross_entropy(verdicts, well.flatten())
        return F.cross_entropy(model.score(last), well[:, -1]) + lessons

    def make() -> Any:
        start = AutoModelForCausalLM.from_pretrained(policy)
        start.config.id2label, start.config.label2id = {0: "wrong", 1: "right"}, {"wrong": 0, "right": 1}
        model = LlamaForSequenceClassification(start.config)
        model.model.load_state_dict(start.model.state_dict())
        _fit(torch.nn.ModuleList([model, torch.nn.Linear(start.config.hidden_size, len(words) + 2)]), loss, steps, 2e-3)
        return model

    return _cached(key, words, make)


def word_tokenizer(words: Sequence[str]) -> Any:
    """A tokenizer that splits at spaces. `words` must include PAD. Without EOS, responses never stop early."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=PAD, eos_token=EOS if EOS in words else None)


def _cached(key: str, words: Sequence[str], make: Callable[[], Any], seed: int = 0) -> Path:
    folder = cache_folder() / key
    if folder.exists():
        return folder
    with wrap_errors(f"Cannot write to {folder.parent}", "Set CREDIT_CACHE to a folder that you can write to."):
        folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{key}.lock")):
        if not folder.exists():  # another process may have made it while this one waited
            logger.info("Teaching a tiny model the task, once; it is kept in %s", folder)
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(seed)
                model = make()
            with atomic(folder) as draft, quietly(folder.parent):
                model.save_pretrained(draft)
                word_tokenizer(words).save_pretrained(draft)
    return folder


def _tiny_llama(words: Sequence[str], context: int, window: int | None) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        **{"model_type": "mistral", "sliding_window": window} if window else {"model_type": "llama"},
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1 if window else 2,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=max(512, context),
        pad_token_id=words.index(PAD),
        bos_token_id=None,
        eos_token_id=words.index(EOS) if EOS in words else None,
    )
    return AutoModelForCausalLM.from_config(config)


def _fit(model: Any, loss: Callable[[Any], Tensor], steps: int, lr: float) -> Any:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        loss(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model
