"""Tests that every device passes: the CPU, the emulated GPU and, with -m gpu, a real one."""
