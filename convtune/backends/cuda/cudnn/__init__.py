"""Convolutions through cuDNN's graph API."""
