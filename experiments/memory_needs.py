"""Works out each process's memory for models of Qwen3's shapes. No such model is loaded, and no GPU is needed.

    python -m experiments.memory_needs

Weights are counted on the meta device. Activations are what autograd saves in one real layer under bf16 autocast on the
CPU, a token at a time. The allocator's slack, the CUDA context and the head's chunk of logits are left out.
"""

import torch
from transformers import AutoModel, AutoModelForCausalLM, Qwen3Config

GIB, MICRO_BATCH, DECODED = 2**30, 4096, 64 * 2048
# Width, MLP width, layers, heads, and whether the head is the embedding.
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, True),
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
}


def config(width: int, mlp: int, layers: int, heads: int, tied: bool, vocabulary: int = 151_936) -> Qwen3Config:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return Qwen3Config(**sizes, num_key_value_heads=8, head_dim=128, tie_word_embeddings=tied, vocab_size=vocabulary)


def saved_bytes(layer: torch.nn.Module, tokens: int) -> int:
    storages = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), torch.autocast("cpu", torch.bfloat16):
        layer(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
    return sum(storages.values())


def main() -> None:
    print(
        "| Model | Whole | LoRA | A reference | A critic | Activations | Checkpointed | Cache |",
        "|---" * 8 + "|",
        sep="\n",
    )
    for name, (width, mlp, layers, heads, tied) in SHAPES.items():
        with torch.device("meta"):
            weights = AutoModelForCausalLM.from_config(config(width, mlp, layers, heads, tied)).num_parameters()
        layer = AutoModel.from_config(config(width, mlp, 1, heads, tied, vocabulary=8))
        a_token = (saved_bytes(layer, 8) - saved_bytes(layer, 4)) / 4
        sizes = [
            *(each * weights for each in (18, 6, 4, 16)),
            MICRO_BATCH * layers * a_token,
            MICRO_BATCH * (layers * width * 4 + a_token),
            DECODED * layers * 2 * 8 * 128 * 4,
        ]
        print(f"| {name} |", *(f"{size / GIB:.1f} |" for size in sizes))


if __name__ == "__main__":
    main()
