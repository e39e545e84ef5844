"""What ``signal`` and ``ndimage`` share: sliding a kernel over an array of any number of axes."""
