"""Code shared by the two benchmarks of the provider bill."""
