# 30 layers, with 9 query heads and 3 KV heads of 64. Up to 8,192 tokens.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: passages
geometry: smollm2-135m
