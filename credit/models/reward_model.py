"""A sequence classifier as a reward function."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from credit.core.errors import blamed_on, require, unknown
from credit.models.architecture import context_length
from credit.models.prompts import is_chat

_BATCH = 32
logger = logging.getLogger("credit")


class RewardModel:
    """Scores the text of prompt and completion, with the classifier's own tokenizer.

    A model with one output gives that output. Otherwise the reward is the probability of `label`, which for two
    labels defaults to the second.
    """

    def __init__(self, name: str, label: str | None, device: torch.device) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        remedy = "A reward is a function, file.py:name, or the hub name or folder of a sequence classifier."
        with blamed_on(f"Cannot load the reward model {name!r}", remedy):
            model, loading = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True)
            self.tokenizer = AutoTokenizer.from_pretrained(name)
        untrained = sorted(loading["missing_keys"])
        require(
            not untrained, f"{name} has no trained weights for {untrained[:3]}, so it would score at random. {remedy}"
        )
        self.__name__, self.model = name, model.to(device).eval()
        self.limit = min(context_length(model), self.tokenizer.model_max_length)
        labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
        require(label or len(labels) <= 2, f"{name} has the labels {labels}. Choose one with reward_label=LABEL.")
        if label and label not in labels:
            raise unknown("reward_label", label, labels)
        self.index = labels.index(label) if label else len(labels) - 1
        logger.info("Reward: %s of %s", f"P({labels[self.index]})" if len(labels) > 1 else "the output", name)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        encoded = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        longest = max(map(len, encoded))
        require(
            longest <= self.limit,
            f"A prompt with its response has {longest} tokens, but the reward model {self.__name__} reads at most "
            f"{self.limit}. Lower max_new_tokens or shorten the prompts.",
        )
        # A causal classifier finds the last token by the pad id in its config; without one, it takes no batches.
        pad = self.model.config.get_text_config().pad_token_id
        size, scores = 1 if pad is None else _BATCH, []
        for start in range(0, len(encoded), size):
            rows = encoded[start : start + size]
            width = max(map(len, rows))
            ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=self.model.device)
            mask = ids.new_tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
            logits = self.model(input_ids=ids, attention_mask=mask).logits.float()
            scores += (logits.softmax(-1) if logits.shape[1] > 1 else logits)[:, self.index].tolist()
        return scores

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        if not is_chat(prompt):
            return self.tokenizer(prompt + completion, verbose=False)["input_ids"]
        messages = [*prompt, *completion]
        if not self.tokenizer.chat_template:
            return self.tokenizer("\n".join(message["content"] for message in messages), verbose=False)["input_ids"]
        text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
