"""`openattn generate`."""

import sys
from pathlib import Path

from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.index import read_document
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.integrations.transformers.api import apply
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache
from openattn_plugin.kv_cache.index_file import IndexHeader
from sparseattn_core.artifacts import load_header
from sparseattn_core.backends import Backend
from sparseattn_core.cli import say
from sparseattn_core.devices import choose_device
from sparseattn_core.errors import InputError
from sparseattn_core.text import require_unicode


def run_generation(
    recipe: Recipe,
    prompt: str,
    document: Path | None,
    index: str | None,
    device: str | None,
    backend: Backend,
    compiles: bool,
) -> None:
    if document is not None and index is not None:
        raise InputError("Give --document or --index, not both.")
    if not prompt.strip():
        raise InputError("The prompt is empty. Give --prompt some text.")
    require_unicode(prompt, "The prompt")
    header = None if index is None else load_header(index, IndexHeader)
    text, keywords = "" if document is None else read_document(document), recipe.apply_keywords()
    chat, cache = Chat(recipe, choose_device(device)), None
    document_ids = chat.document_ids(text)
    if index is not None and header is not None:
        cache = OpenAttentionCache.load(index, chat.model)
        document_ids = cache.token_ids[0, : header.document_tokens or None].tolist()
    token_ids = chat.with_question(document_ids, prompt)
    with apply(chat.model, backend=backend, compile=compiles, **keywords) as run:
        say(chat.answer(token_ids, cache))
    say(run.report(), sys.stderr)  # So that the output is the answer alone.
