"""The kernels of the paper's search, which needs contiguous storage. A head is one query head of one sequence."""
