"""Loading a recipe's model, and putting documents and questions to it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from rich.progress import Progress
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.features import require_supported
from sparseattn_core.cli import progress_bars
from sparseattn_core.devices import choose_dtype
from sparseattn_core.errors import InputError

_MARK = "<the user's text>"
_FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}"  # In place of a template's clock.
_MOST_CHARACTERS_IN_A_TOKEN = 64  # As a mean over a document: a longer one is refused without being tokenised.


def context_length(config: Any) -> int:
    """RoPE scaling extends the context, and configs such as Qwen's don't raise `max_position_embeddings` for it."""
    text = config.get_text_config(decoder=True)
    rope, length = getattr(text, "rope_parameters", None) or {}, getattr(text, "max_position_embeddings", sys.maxsize)
    if (rope := rope.get("full_attention", rope)).get("rope_type") not in ("yarn", "linear", "dynamic"):
        return length
    return max(length, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", length)))


class Chat:
    """The weights load on first use, so that a text that is too long is refused before that.

    A document and a question are tokenised apart, so the document's tokens are the same whatever follows.
    """

    def __init__(self, recipe: Recipe, device: torch.device, has_fixed_date: bool = False) -> None:
        self.recipe, self.device = recipe, device
        self._source = os.path.expanduser(recipe.model)
        self.config = self._load(AutoConfig)
        require_supported(self.config)
        self.max_tokens = context_length(self.config)
        self.tokenizer = self._load(AutoTokenizer)
        before, after = self.tokenizer.bos_token or "", ""
        if self.tokenizer.chat_template:
            turn = [{"role": "user", "content": _MARK}]
            template = _FIXED_DATE * has_fixed_date + self.tokenizer.get_chat_template()
            text = self.tokenizer.apply_chat_template(
                turn,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=recipe.thinking,
            )
            before, _, after = text.partition(_MARK)
        self._before, self._after = (self.tokenizer.encode(text, add_special_tokens=False) for text in (before, after))

    def _load(self, auto_class: Any, **keywords: Any) -> Any:
        try:
            return auto_class.from_pretrained(self._source, trust_remote_code=False, **keywords)
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"Can't load {self.recipe.model} as a transformers model: {error}") from None

    @cached_property
    def model(self) -> Any:
        is_text_only = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class = AutoModelForCausalLM if is_text_only else AutoModelForImageTextToText
        return self._load(auto_class, dtype=choose_dtype(self.recipe.dtype, self.device), device_map=self.device)

    def encode(self, text: str) -> list[int]:
        """The name of a special token in a user's text stays text."""
        self.require_room(len(text) // _MOST_CHARACTERS_IN_A_TOKEN)
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def require_room(self, tokens: int) -> None:
        if tokens >= self.max_tokens:
            raise InputError(
                f"The text has at least {tokens:,} tokens, and the model takes under {self.max_tokens:,}. Shorten it."
            )

    def document_ids(self, document: str) -> list[int]:
        """The start of the user's turn, and then the document, which may be empty."""
        token_ids = self._before + self.encode(document.rstrip() + "\n\n" if document else "")
        self.require_room(len(token_ids))
        return token_ids

    def with_question(self, document_ids: list[int], question: str, answer_start: str | None = "") -> list[int]:
        """With None for the start of the model's answer, the user's turn is left open, for the model to go on."""
        token_ids = document_ids + self.encode(question)
        if answer_start is not None:
            token_ids += self._after + self.encode(answer_start)
        self.require_room(len(token_ids))
        return token_ids

    def first_tokens(self, text: str, count: int, name: str) -> list[int]:
        """Of a plain text, with no chat template."""
        start = text[: count * _MOST_CHARACTERS_IN_A_TOKEN]
        token_ids = self.tokenizer.encode(start, split_special_tokens=True, verbose=False)
        if len(token_ids) < count:
            raise InputError(f"{name} has {len(token_ids):,} tokens, and {count:,} are needed. Lower --context.")
        return token_ids[:count]

    @contextmanager
    def showing_prefill(self, tokens: int, bars: Progress | None = None) -> Iterator[None]:
        layers = Adapter(self.model).blocks
        with _bar(f"Reading {tokens:,} tokens, by layer", len(layers), bars) as advance, ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(lambda *_: advance()))
            yield

    def answer(
        self,
        token_ids: list[int],
        cache: Any = None,
        most_tokens: int | None = None,
        is_done: Callable[[str], bool] | None = None,
        bars: Progress | None = None,
    ) -> str:
        inputs = torch.tensor([token_ids], device=self.device)
        limit = min(most_tokens or self.recipe.max_new_tokens, self.max_tokens - len(token_ids))

        def text_of(output: torch.Tensor) -> str:
            return self.tokenizer.decode(output[0, len(token_ids) :], skip_special_tokens=True)

        with _bar("Answering", limit, bars) as advance:

            def after_token(output: torch.Tensor, scores: Any, **others: Any) -> torch.Tensor:
                advance()
                return output.new_full([1], is_done is not None and is_done(text_of(output)), dtype=torch.bool)

            options = {
                "do_sample": False,
                "use_cache": True,
                "stopping_criteria": [after_token],
                "max_new_tokens": limit,
            }
            options[Adapter(self.model).cache_keyword] = cache
            return text_of(self.model.generate(inputs, attention_mask=torch.ones_like(inputs), **options))


@contextmanager
def _bar(label: str, total: int, shared: Progress | None) -> Iterator[Callable[[], None]]:
    """A bar that goes when its work is done, among `shared` if there are bars already."""
    with progress_bars(transient=True) if shared is None else nullcontext(shared) as bars:
        bar = bars.add_task(label, total=total)
        yield lambda: bars.advance(bar)
        bars.remove_task(bar)
