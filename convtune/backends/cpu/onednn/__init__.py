"""oneDNN's convolutions as candidates, where any oneDNN 3 is installed."""
