"""The compiled kernels, or for each one that failed to build, its log."""
