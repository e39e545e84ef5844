"""Keeping a quantized graph's activations in 8 bits, on a CPU.

torchao's PT2E flow leaves each operator in float32, between nodes that dequantize its operands and
one that quantizes its result. ``convolution`` makes one step of such a convolution or linear layer,
and ``between`` does so for sums and pooling. ``coding`` reads those nodes.
"""
