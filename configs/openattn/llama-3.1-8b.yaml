# 32 layers, with 32 query heads and 8 KV heads of 128. Up to 131,072 tokens. The weights are gated: run `hf auth login`.
model: meta-llama/Llama-3.1-8B-Instruct
prompts: passages
max_new_tokens: 512
