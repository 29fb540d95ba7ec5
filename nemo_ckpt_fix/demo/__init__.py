"""The demo, with the real ranks, small model and CPU shims that tests and benchmarks borrow."""
