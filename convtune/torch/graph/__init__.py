"""The graph pass behind ``optimize`` and the ``torch.compile`` back end, and what it produces.

The pass takes a graph of ATen operators that changes no tensor in place. ``fusion`` replaces each
convolution, together with what can be folded or fused into it, by one ``Step``. On a CPU, so it
does with linear layers, and ``between`` makes steps of norms, pooling and the like. Steps give
channels-last results, so ``layout`` restores PyTorch's order wherever that could be noticed.
``buffers`` decides which memory is used again, ``queueing`` lets consecutive steps run from
compiled code, and ``program`` runs the new graph. ``constants`` computes what frozen weights
decide, ``live`` has what changing weights need, and ``cuda_graphs`` replays ``optimize``'s program
on a GPU. ``quantized`` makes the steps of a graph in 8 bits.
"""
