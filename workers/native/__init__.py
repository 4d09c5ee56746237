"""Float32 kernels for x86 processors, in C++ that is compiled on first use."""
