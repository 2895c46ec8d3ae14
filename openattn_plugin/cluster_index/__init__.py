"""The cluster index of one layer, and the two searches that read it. It knows only tensors.

A *codebook* is what is fitted to a sequence's keys. The *index* follows from the codebook and the cached tokens, so it
can be dropped and built again at any time. Each sequence has a *slot*: its place along the first axis of both.
"""
