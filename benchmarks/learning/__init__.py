"""Does routing learn as well as attention? `python -m benchmarks.learning` runs three trials."""
