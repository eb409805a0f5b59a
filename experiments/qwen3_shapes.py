"""The configs of the dense Qwen3 models, for building them without weights or a network."""

from typing import Any

from transformers import Qwen3Config

from credit.tasks.warm_start import EOS, PAD, word_tokenizer

VOCAB_SIZE = 151_936
SHAPES = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}


def qwen3_config(size: str, **changes: Any) -> Qwen3Config:
    shared = {
        "vocab_size": VOCAB_SIZE,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": size != "8B",
        "pad_token_id": 0,
        "eos_token_id": 1,
        "dtype": "bfloat16",
    }
    return Qwen3Config(**SHAPES[size] | shared | changes)


def numbered_words(vocab_size: int) -> Any:
    """A tokenizer whose words are w2, w3 and so on."""
    return word_tokenizer([PAD, EOS, *(f"w{index}" for index in range(2, vocab_size))])
