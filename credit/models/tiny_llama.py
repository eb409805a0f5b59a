"""Decodes the synthetic tasks' models, whose steps would otherwise go almost wholly on Python's overhead."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from credit.models.capabilities import agree, probe_ids
from credit.models.kv_cache import PlainDecoder

_MAX_HIDDEN_SIZE = 128


class _Layer(NamedTuple):
    """A layer's weight matrices. The first and third have the weight of the RMS norm before them folded in."""

    qkv_proj: Tensor
    o_proj: Tensor
    gate_up_proj: Tensor
    down_proj: Tensor


class TinyLlamaDecoder:
    """As `CachedDecoder`, for prompts of one length."""

    logits: Tensor

    @torch.no_grad()
    def __init__(self, model: Any, ids: Tensor, max_new_tokens: int) -> None:
        trunk = model.model
        self.heads = model.config.num_attention_heads
        self.eps = model.config.rms_norm_eps
        self.embeddings = trunk.embed_tokens.weight
        self.lm_head = model.lm_head.weight * trunk.norm.weight
        self.layers = [_fuse_layer(layer) for layer in trunk.layers]

        max_length = ids.shape[1] + max_new_tokens
        cos, sin = trunk.rotary_emb(self.embeddings, torch.arange(max_length)[None])
        head_dim = sin.shape[-1]
        self.cos = cos[0]
        # RoPE's rotate_half swaps the halves and negates the first. The sign is folded in here, leaving a roll.
        self.sin = sin[0].where(torch.arange(head_dim) >= head_dim // 2, -sin[0])

        # [layers, keys and values, rows, heads, positions, head_dim]
        self.kv_cache = self.embeddings.new_empty(len(self.layers), 2, len(ids), self.heads, max_length, head_dim)
        self.position = 0
        self._forward(ids)

    def select(self, rows: Tensor) -> None:
        filled = self.kv_cache[..., : self.position, :]
        layers, _, _, heads, max_length, head_dim = self.kv_cache.shape
        self.kv_cache = filled.new_empty(layers, 2, len(rows), heads, max_length, head_dim)
        self.kv_cache[..., : self.position, :] = filled[:, :, rows]
        self.logits = self.logits[rows]

    def append(self, tokens: Tensor) -> None:
        self._forward(tokens[:, None])

    def _forward(self, ids: Tensor) -> None:
        rows, count = ids.shape
        new = slice(self.position, self.position + count)
        self.position += count
        cos = self.cos[new]
        sin = self.sin[new]
        hidden = F.embedding(ids, self.embeddings)
        width = hidden.shape[-1:]
        for cache, layer in zip(self.kv_cache, self.layers, strict=True):
            qkv = F.linear(F.rms_norm(hidden, width, eps=self.eps), layer.qkv_proj)
            qkv = qkv.view(rows, count, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            queries_and_keys = qkv[:2]
            rotated = queries_and_keys.roll(cos.shape[1] // 2, -1)
            queries_and_keys.mul_(cos).addcmul_(rotated, sin)
            cache[..., new, :] = qkv[1:]
            keys, values = cache[..., : self.position, :]
            attended = F.scaled_dot_product_attention(qkv[0], keys, values, is_causal=count > 1)
            hidden = hidden + F.linear(attended.transpose(1, 2).flatten(2), layer.o_proj)
            gate, up = F.linear(F.rms_norm(hidden, width, eps=self.eps), layer.gate_up_proj).chunk(2, -1)
            hidden = hidden + F.linear(F.silu(gate) * up, layer.down_proj)
        self.logits = F.linear(F.rms_norm(hidden[:, -1], width, eps=self.eps), self.lm_head)


@torch.no_grad()
def is_tiny_llama(model: Any) -> bool:
    """Whether it is a plain small Llama in fp32 on the CPU, and decodes here as its own forward pass does."""
    config = model.config
    if not (
        type(model).__name__ == "LlamaForCausalLM"
        and config.hidden_size <= _MAX_HIDDEN_SIZE
        and config.num_key_value_heads == config.num_attention_heads
        and config.rope_parameters["rope_type"] == "default"
        and (config.hidden_act, config.attention_bias, config.mlp_bias) == ("silu", False, False)
        and (model.device.type, model.dtype) == ("cpu", torch.float32)
        and all(type(layer) is nn.Linear for name, layer in model.named_modules() if name.endswith(("proj", "head")))
    ):
        return False
    ids = probe_ids(model)
    decoder = TinyLlamaDecoder(model, ids[:, :-1], 1)
    decoder.append(ids[:, -1])
    return agree(decoder.logits, PlainDecoder(model, ids, torch.full((len(ids),), ids.shape[1])).logits)


def _fuse_layer(layer: Any) -> _Layer:
    attention = layer.self_attn
    qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    gate_up = torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight])
    return _Layer(
        qkv_proj=qkv * layer.input_layernorm.weight,
        o_proj=attention.o_proj.weight,
        gate_up_proj=gate_up * layer.post_attention_layernorm.weight,
        down_proj=layer.mlp.down_proj.weight,
    )
