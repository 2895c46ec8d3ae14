"""A tokenizer with one token for each word that a small model's captions have."""

import re
from collections.abc import Iterable

import tokenizers
from transformers import PreTrainedTokenizerFast


def word_tokenizer(phrases: Iterable[str]) -> PreTrainedTokenizerFast:
    words = ["<pad>", "</s>", "<unk>", *sorted({word for phrase in phrases for word in re.findall(r"\w+|,", phrase)})]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
