"""Loading a recipe's model, and putting documents and questions to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from openattn_plugin.adapter import Adapter, require_supported
from openattn_plugin.commands.recipe import Recipe
from sparseattn_core.cli import progress_bars
from sparseattn_core.devices import choose_dtype
from sparseattn_core.errors import InputError

_MARK = "<the user's text>"
_MOST_CHARACTERS_IN_A_TOKEN = 64  # As a mean over a document: a longer one is refused without being tokenised.


class Chat:
    """The weights load on first use, so that a text that is too long is refused before that.

    A document and a question are tokenised apart, so the document's tokens are the same whatever follows.
    """

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        self._source = os.path.expanduser(recipe.model)
        self.config = self._load(AutoConfig)
        require_supported(self.config)
        self.tokenizer = self._load(AutoTokenizer)
        before, after = self.tokenizer.bos_token or "", ""
        if self.tokenizer.chat_template:
            turn = [{"role": "user", "content": _MARK}]
            text = self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            before, _, after = text.partition(_MARK)
        self._before, self._after = (self.tokenizer.encode(text, add_special_tokens=False) for text in (before, after))

    def _load(self, auto_class: Any, **keywords: Any) -> Any:
        try:
            return auto_class.from_pretrained(self._source, trust_remote_code=False, **keywords)
        except (OSError, ValueError) as error:
            raise InputError(f"Can't load {self.recipe.model} as a transformers model: {error}") from None

    @cached_property
    def model(self) -> Any:
        return self._load(
            AutoModelForCausalLM, dtype=choose_dtype(self.recipe.dtype, self.device), device_map=self.device
        )

    def _encode(self, text: str) -> list[int]:
        """The name of a special token in a user's text stays text."""
        self.require_room(len(text) // _MOST_CHARACTERS_IN_A_TOKEN)
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def require_room(self, tokens: int) -> None:
        if tokens >= (limit := self.config.max_position_embeddings):
            raise InputError(
                f"The text has at least {tokens:,} tokens, and the model takes under {limit:,}. Shorten it."
            )

    def document_ids(self, document: str) -> list[int]:
        """The start of the user's turn, and then the document, which may be empty."""
        token_ids = self._before + self._encode(document.rstrip() + "\n\n" if document else "")
        self.require_room(len(token_ids))
        return token_ids

    def with_question(self, document_ids: list[int], question: str) -> list[int]:
        token_ids = document_ids + self._encode(question) + self._after
        self.require_room(len(token_ids))
        return token_ids

    @contextmanager
    def showing_prefill(self, tokens: int) -> Iterator[None]:
        layers = Adapter(self.model).decoder.layers
        with progress_bars() as bars:
            bar = bars.add_task(f"Reading {tokens:,} tokens, by layer", total=len(layers))
            hooks = [layer.register_forward_hook(lambda *_: bars.advance(bar)) for layer in layers]
            try:
                yield
            finally:
                for hook in hooks:
                    hook.remove()

    def answer(self, token_ids: list[int], cache: Any = None) -> str:
        inputs = torch.tensor([token_ids], device=self.device)
        limit = min(self.recipe.max_new_tokens, self.config.max_position_embeddings - len(token_ids))
        with progress_bars(transient=True) as bars:
            bar = bars.add_task("Answering", total=limit)

            def advance(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                bars.advance(bar)
                return scores

            options = {"do_sample": False, "use_cache": True, "logits_processor": [advance]}
            options[Adapter(self.model).cache_keyword] = cache
            output = self.model.generate(
                inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=limit, **options
            )
        return self.tokenizer.decode(output[0, len(token_ids) :], skip_special_tokens=True)
