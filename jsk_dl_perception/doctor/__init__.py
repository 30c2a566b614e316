"""Whether the GPU stack works, and if not, why."""
