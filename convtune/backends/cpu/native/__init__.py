"""convtune's own compiled kernels as candidates, where the installation could build them."""
