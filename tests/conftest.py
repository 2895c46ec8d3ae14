import os
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch


def _mend_interpreted_loads():
    """Triton 3.9's interpreter broadcasts a scalar condition to integers, which its own load then refuses."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock = InterpreterBuilder.create_masked_load

    def load(self, pointers, mask, *args, **kwargs):
        return stock(self, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *args, **kwargs)

    InterpreterBuilder.create_masked_load = load


def _mend_interpreted_fp8():
    """Triton's interpreter loses the carry when it rounds a mantissa up, which halves some values."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock = InterpreterBuilder.create_fp_to_fp

    def convert(self, source, dtype, *args, **kwargs):
        if not dtype.scalar.is_fp8e4nv():
            return stock(self, source, dtype, *args, **kwargs)
        rounded = torch.tensor(source.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return TensorHandle(rounded.view(torch.uint8).numpy(), dtype.scalar)

    InterpreterBuilder.create_fp_to_fp = convert


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.
    if find_spec("triton"):
        _mend_interpreted_fp8()
    if find_spec("triton") and version("triton").startswith("3.9."):
        _mend_interpreted_loads()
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
