"""The kernels of the two-level search.

`head` is one KV head of one sequence of the batch, with its group of queries, and addresses the step's inputs and
scratch memory. `index_head` is the same head in the cluster index, where the sequence has a slot.
"""
