"""What the benchmarks share: workloads, timers and peers."""
