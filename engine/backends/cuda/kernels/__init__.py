"""Triton kernels, each beside the function that launches it.

Offsets that grow with the batch or the cache are int64: either can pass 2**31 elements. Counts
that change from step to step are not specialized on, or each new one could stall for a compile.
"""
