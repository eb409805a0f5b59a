"""Small real tokenizers of the three families, and classifiers that use them."""

import json
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from credit import RewardModel

CORPUS = [
    "The movie was great. I am un happy, un well, happy!",
    "café naïve 中文 很好  so   so",
    "unhappy films: 12 of 30?",
] * 3
FAMILIES = ["bytes", "metaspace", "wordpiece"]


@cache
def trained_tokenizer(family, size=300):
    specials = ["<pad>", "<eos>", "<unk>", "<s>"]
    if family == "bytes":  # as GPT-2's
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=specials, initial_alphabet=alphabet)
    elif family == "metaspace":  # as Llama 2's: it drops a text's first space, and spells unknown characters in bytes
        inner = Tokenizer(models.BPE(byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        inner.decoder = decoders.Sequence(steps)
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
        trainer = trainers.BpeTrainer(
            vocab_size=size + 40, special_tokens=[*specials, *(f"<0x{byte:02X}>" for byte in range(256))]
        )
    else:  # as BERT's: it loses case, accents and spacing
        inner = Tokenizer(models.WordPiece(unk_token="<unk>"))
        inner.normalizer, inner.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        inner.decoder = decoders.WordPiece()
        inner.post_processor = processors.TemplateProcessing("<s> $A <eos>", special_tokens=[("<s>", 3), ("<eos>", 1)])
        trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=specials)
    trainer.show_progress = False
    inner.train_from_iterator(CORPUS, trainer)
    if family == "metaspace":  # the trainer marked the bytes as special
        stored = json.loads(inner.to_str())
        stored["added_tokens"] = stored["added_tokens"][: len(specials)]
        inner = Tokenizer.from_str(json.dumps(stored))
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def tiny_scorer(model_type, tokenizer, labels=1, **changes):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    shape |= {"vocab_size": len(tokenizer), "num_labels": labels, "initializer_range": 0.3, "pad_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **shape | changes)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return RewardModel(AutoModelForSequenceClassification.from_config(config), tokenizer, device=device)


AWKWARD = [
    "<think>a<b</think> <<3*4=12>> &amp; $x$",
    "</span></div></script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">",
    "  two  spaces\tand a tab\n\nCafé e\u0301 中文 😀👩‍👩‍👧 שלום ",
    '{{ 7 * 7 }} \\n "quoted" <!-- <a href=//example.invalid>',
    "",
    "esc \x1b[2J, nul \x00, cr \r\n and \u202eflipped",
]
