"""A GPU on the host: the real cuDNN plans, and doubles stand in for CuPy and the launch."""
