"""The CUDA engine. compiler/ turns a model into a plan, runtime/ runs it, and kernels/ has the hand-written CUDA."""
