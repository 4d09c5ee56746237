"""Kernels for x86 processors in float32 and bfloat16, in C++ that is compiled on first use."""
