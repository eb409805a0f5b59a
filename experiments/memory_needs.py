"""Works out each process's memory for models of Qwen3's shapes. No such model is loaded, and no GPU is needed.

    python -m experiments.memory_needs

Weights are counted on the meta device. Activations are what autograd saves in one real layer under bf16 autocast on the
CPU, per token. The allocator's slack, the CUDA context and the head's chunk of logits are left out.
"""

import argparse
from typing import NamedTuple

import torch
from transformers import AutoModel, AutoModelForCausalLM, Qwen3Config


class Shape(NamedTuple):
    width: int
    mlp_width: int
    layers: int
    heads: int
    tied_embeddings: bool


SHAPES = {
    "0.6B": Shape(width=1024, mlp_width=3072, layers=28, heads=16, tied_embeddings=True),
    "1.7B": Shape(width=2048, mlp_width=6144, layers=28, heads=16, tied_embeddings=True),
    "4B": Shape(width=2560, mlp_width=9728, layers=36, heads=32, tied_embeddings=True),
    "8B": Shape(width=4096, mlp_width=12288, layers=36, heads=32, tied_embeddings=False),
}
KV_HEADS = 8
HEAD_DIM = 128
MICRO_BATCH_TOKENS = 4096
CACHED_TOKENS = 64 * 2048
FP32_BYTES = 4
# In fp32, a weight takes 4 bytes, its gradient 4, and AdamW's moments 8. The policy's bf16 copy under autocast takes 2.
BYTES_PER_WEIGHT = {"Whole": 18, "LoRA": 6, "A reference": 4, "A critic": 16}


def make_config(shape: Shape, vocab_size: int = 151_936) -> Qwen3Config:
    return Qwen3Config(
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        tie_word_embeddings=shape.tied_embeddings,
        vocab_size=vocab_size,
    )


def saved_bytes(layer: torch.nn.Module, tokens: int) -> int:
    """What autograd keeps for the backward pass."""
    storages = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), torch.autocast("cpu", torch.bfloat16):
        layer(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
    return sum(storages.values())


def bytes_needed(shape: Shape) -> dict[str, float]:
    """By the column of the table."""
    with torch.device("meta"):
        num_weights = AutoModelForCausalLM.from_config(make_config(shape)).num_parameters()
    one_layer = AutoModel.from_config(make_config(shape._replace(layers=1), vocab_size=8))
    # The difference leaves out what does not grow with the tokens, such as the weights.
    saved_per_token = (saved_bytes(one_layer, tokens=8) - saved_bytes(one_layer, tokens=4)) / 4

    needs: dict[str, float] = {column: size * num_weights for column, size in BYTES_PER_WEIGHT.items()}
    needs["Activations"] = MICRO_BATCH_TOKENS * shape.layers * saved_per_token
    # Gradient checkpointing keeps each layer's input, and the activations of one layer at a time.
    needs["Checkpointed"] = MICRO_BATCH_TOKENS * (shape.layers * shape.width * FP32_BYTES + saved_per_token)
    needs["Cache"] = CACHED_TOKENS * shape.layers * 2 * KV_HEADS * HEAD_DIM * FP32_BYTES  # keys and values
    return needs


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print("| Model | Whole | LoRA | A reference | A critic | Activations | Checkpointed | Cache |")
    print("|---|---|---|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        gibibytes = [f"{size / 2**30:.1f}" for size in bytes_needed(shape).values()]
        print(f"| {name} | {' | '.join(gibibytes)} |")


if __name__ == "__main__":
    main()
