from benchmarks.mkl import choose_kernels

choose_kernels()
