"""The paper's search: each query head has clusters to itself, and scans the codes of every token."""
