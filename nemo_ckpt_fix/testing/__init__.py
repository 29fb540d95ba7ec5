"""Real ranks, a small model and CPU shims, for the demo, the tests and the benchmarks."""
