"""The GPU kit: tests and benchmarks for a host that has a card and no network. See docs/gpu-kit.md."""
