"""The kernels of the paper's search. A head is one query head of one sequence."""
