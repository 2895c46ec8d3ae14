"""The KV cache: storage for keys and values, the token history, and an indexed document with its file."""
