"""Decodes the synthetic tasks' models, whose steps would otherwise go almost wholly on Python's overhead."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from credit.models.capabilities import agree, probe_ids
from credit.models.kv_cache import PlainDecoder

_MOST_WIDTH = 128


class TinyLlamaDecoder:
    """As `CachedDecoder`, for prompts of one length."""

    logits: Tensor

    @torch.no_grad()
    def __init__(self, model: Any, ids: Tensor, max_new_tokens: int) -> None:
        trunk, config, length = model.model, model.config, ids.shape[1] + max_new_tokens
        self.heads, self.eps, self.position = config.num_attention_heads, config.rms_norm_eps, 0
        self.table, self.head = trunk.embed_tokens.weight, model.lm_head.weight * trunk.norm.weight
        self.layers = [
            (
                _joined(layer.input_layernorm, layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                layer.self_attn.o_proj.weight,
                _joined(layer.post_attention_layernorm, layer.mlp.gate_proj, layer.mlp.up_proj),
                layer.mlp.down_proj.weight,
            )
            for layer in trunk.layers
        ]
        self.cos, sin = (each[0] for each in trunk.rotary_emb(self.table, torch.arange(length)[None]))
        size = sin.shape[1]
        self.sin = sin.where(torch.arange(size) >= size // 2, -sin)
        self.cache = self.table.new_empty(len(self.layers), 2, len(ids), self.heads, length, size)
        self._forward(ids)

    def select(self, rows: Tensor) -> None:
        held, shape = self.cache[..., : self.position, :], self.cache.shape
        self.cache, self.logits = held.new_empty(*shape[:2], len(rows), *shape[3:]), self.logits[rows]
        self.cache[..., : self.position, :] = held[:, :, rows]

    def append(self, tokens: Tensor) -> None:
        self._forward(tokens[:, None])

    def _forward(self, ids: Tensor) -> None:
        (rows, count), start, hidden = ids.shape, self.position, F.embedding(ids, self.table)
        self.position, width = start + count, hidden.shape[-1:]
        cos, sin = self.cos[start : self.position], self.sin[start : self.position]
        for cache, (attend, merge, widen, narrow) in zip(self.cache, self.layers, strict=True):
            parts = F.linear(F.rms_norm(hidden, width, eps=self.eps), attend).view(rows, count, 3, self.heads, -1)
            parts = parts.permute(2, 0, 3, 1, 4)
            turned = parts[:2].roll(cos.shape[1] // 2, -1)
            parts[:2].mul_(cos).addcmul_(turned, sin)
            cache[..., start : self.position, :] = parts[1:]
            keys, values = cache[..., : self.position, :]
            seen = F.scaled_dot_product_attention(parts[0], keys, values, is_causal=count > 1)
            hidden = hidden + F.linear(seen.transpose(1, 2).flatten(2), merge)
            gate, up = F.linear(F.rms_norm(hidden, width, eps=self.eps), widen).chunk(2, -1)
            hidden = hidden + F.linear(F.silu(gate) * up, narrow)
        self.logits = F.linear(F.rms_norm(hidden[:, -1], width, eps=self.eps), self.head)


@torch.no_grad()
def is_tiny_llama(model: Any) -> bool:
    """Whether it is a plain small Llama in fp32 on the CPU, and decodes here as its own forward pass does."""
    config = model.config
    if not (
        type(model).__name__ == "LlamaForCausalLM"
        and config.hidden_size <= _MOST_WIDTH
        and config.num_key_value_heads == config.num_attention_heads
        and config.rope_parameters["rope_type"] == "default"
        and (config.hidden_act, config.attention_bias, config.mlp_bias) == ("silu", False, False)
        and (model.device.type, model.dtype) == ("cpu", torch.float32)
        and all(type(part) is nn.Linear for name, part in model.named_modules() if name.endswith(("proj", "head")))
    ):
        return False
    ids = probe_ids(model)
    decoder = TinyLlamaDecoder(model, ids[:, :-1], 1)
    decoder.append(ids[:, -1])
    return agree(decoder.logits, PlainDecoder(model, ids, torch.full((len(ids),), ids.shape[1])).logits)


def _joined(norm: Any, *layers: Any) -> Tensor:
    return torch.cat([layer.weight for layer in layers]) * norm.weight
