"""Questions on a long document with OpenAttention. The document is read once, and each question starts from there."""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import openattn_plugin as openattn

# Llama-3.2's chat template holds today's date. With a fixed one, a saved index still matches its input tomorrow.
DATE = "01 Jan 2025"


def main(
    document: Path,
    questions: list[str],
    model_id: str = "meta-llama/Llama-3.1-8B-Instruct",
    budget: float = 0.03,
    max_new_tokens: int = 256,
    index: Path | None = None,
) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=dtype).to(device)
    tokenizer, text = AutoTokenizer.from_pretrained(model_id), document.read_text(encoding="utf-8-sig")

    def user_turn(content: str, **options: bool) -> dict[str, torch.Tensor]:
        turn = [{"role": "user", "content": content}]
        variables = {"date_string": DATE, "enable_thinking": False}
        return tokenizer.apply_chat_template(turn, return_tensors="pt", **variables, **options).to(device)

    with openattn.apply(model, budget=budget) as run:
        if index is not None and index.exists():
            cache = openattn.OpenAttentionCache.load(index, model)
        else:
            # The turn is left open, so that these tokens are how every question's input begins.
            cache = openattn.index(model, user_turn(text, continue_final_message=True)["input_ids"])
            if index is not None:
                cache.save(index)
        for question in questions:
            inputs = user_turn(f"{text}\n\n{question}", add_generation_prompt=True)
            output = model.generate(**inputs, past_key_values=cache, max_new_tokens=max_new_tokens)
            print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    print(run.report())


if __name__ == "__main__":
    typer.run(main)
