"""The kernels of the two-level search. A head is one KV head of one sequence, with its group of queries."""
