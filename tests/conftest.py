import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A folder with a tiny Llama and a byte-level tokenizer that has a chat template."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    from tests.openattn.tiny import llama

    alphabet = ["<pad>", "<turn>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<turn>")
    tokenizer.chat_template = "<turn>user: {{ messages[0].content }}{% if add_generation_prompt %}<turn>{% endif %}"
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    llama(vocab_size=len(alphabet), max_position_embeddings=1024).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
