"""The paper's search: each query head has its own clusters, and scans the codes of every row."""
