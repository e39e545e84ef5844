"""The CUDA back end: cuDNN for convolutions, CuPy for arrays, memory and streams."""
