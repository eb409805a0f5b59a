"""KL(reference || policy) over the whole vocabulary, and SparsePO's masks, for the losses on pairs."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from credit.models.capabilities import probe_ids, unwrapped
from credit.models.network import Network
from credit.models.packing import MicroBatch

_CHUNK_LOGITS = 2**24


class Divergence:
    """Gives `kl` for a micro-batch's tokens, and with `masks` (1 or 2 of them) `reward_mask` and `kl_mask`."""

    def __init__(self, policy: Network, reference: Network, masks: int = 0) -> None:
        self._policy, self._reference, self.masks = policy, reference, nn.ModuleList()
        if masks:
            with torch.no_grad():
                layers = self._layers({"input_ids": probe_ids(reference.model), "use_cache": False})
            self.masks.extend(TokenMask([layer.shape[-1] for layer in layers]) for _ in range(masks))
            self.masks.to(reference.model.device)

    def __call__(self, batch: MicroBatch, states: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            theirs = self._reference.states(batch)
        size = max(1, _CHUNK_LOGITS // self._reference.logits(theirs[:1]).shape[1])
        chunks = zip(states.split(size), theirs.split(size), strict=True)
        values = {"kl": torch.cat([checkpoint(self._kl, *pair, use_reentrant=False) for pair in chunks])}
        if self.masks:
            with torch.no_grad():
                inputs = batch.model_inputs(self._reference.model.dtype)
                layers = [layer.flatten(0, 1)[batch.sources].float() for layer in self._layers(inputs)]
            values |= {"reward_mask": self.masks[0](layers), "kl_mask": self.masks[-1](layers)}
        return values

    def _kl(self, states: Tensor, theirs: Tensor) -> Tensor:
        own, reference = self._policy.logits(states).log_softmax(-1), self._reference.logits(theirs).log_softmax(-1)
        chances = reference.exp()
        return (chances * (reference - own).where(chances > 0, 0)).sum(-1)

    def _layers(self, inputs: dict[str, object]) -> list[Tensor]:
        with self._reference.autocast():
            return unwrapped(self._reference.model).base_model(**inputs, output_hidden_states=True).hidden_states[1:]


class TokenMask(nn.Module):
    """relu(a mix over layers of relu(linear(LayerNorm(the reference's hidden state)))). It starts at 1 everywhere."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for width in widths:
            linear = nn.Linear(width, 1)
            nn.init.zeros_(linear.weight)
            nn.init.ones_(linear.bias)
            self.layers.append(nn.Sequential(nn.LayerNorm(width), linear, nn.ReLU()))
        self.mix = nn.Parameter(torch.full((len(widths),), 1 / len(widths)))

    def forward(self, hidden: list[Tensor]) -> Tensor:
        return (torch.cat([layer(own) for layer, own in zip(self.layers, hidden, strict=True)], 1) @ self.mix).relu()
