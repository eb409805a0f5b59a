"""`StepRewardModel`: a process reward model, which says at the end of each step whether the step is right."""

import os
from typing import Any

import torch
from torch import Tensor

from credit.core.errors import require, wrap_errors
from credit.core.rollouts import Rollouts
from credit.models.limits import require_rollouts_fit
from credit.models.loading import load_tokenizer


class StepRewardModel:
    """A causal token classifier with two labels, of which 1 is "right", as TRL's `PRMTrainer` and PURE make.

    It reads the policy's own ids, so it must have the policy's tokenizer.
    """

    def __init__(self, source: Any, device: torch.device, dtype: Any) -> None:
        from transformers import AutoModelForTokenClassification

        model = source
        if isinstance(source, str | os.PathLike):
            with wrap_errors(f"Cannot load the process reward model {source}", "Name a token classifier."):
                model, loading = AutoModelForTokenClassification.from_pretrained(
                    os.path.expanduser(source), dtype=dtype, output_loading_info=True
                )
            missing = sorted(loading["missing_keys"])
            require(not missing, f"{source} has no weights for {missing[:2]}, so it is no trained token classifier.")
            model.to(device)
        require(
            "TokenClassification" in type(model).__name__ and model.config.num_labels == 2,
            "A process reward model must be a transformers token classifier with two labels.",
        )
        self.model = model.eval()
        self.tokenizer = load_tokenizer(model.name_or_path) if model.name_or_path else None

    @torch.no_grad()
    def probabilities(self, rollouts: Rollouts) -> Tensor:
        """[B, T]: the probability of label 1, having read each token."""
        require_rollouts_fit(self.model, rollouts)
        result = torch.zeros(rollouts.action_mask.shape, device=rollouts.device)
        for row, response in enumerate(rollouts.unpad(rollouts.response_ids)):
            if response:
                ids = torch.tensor([rollouts.prompt_of(row) + response], device=self.model.device)
                logits = self.model(input_ids=ids).logits[0, -len(response) :]
                result[row, : len(response)] = logits.float().softmax(-1)[:, 1].to(rollouts.device)
        return result
