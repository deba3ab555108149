"""Native CPU kernels that run row-wise torch code and the optimiser. See docs/performance.md."""
