"""The NVIDIA backend: Triton kernels, cuBLAS and CUDA graphs. See docs/gpu.md."""
