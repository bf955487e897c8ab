"""What runs in an engine's own process for `benchmarks.probe`."""
