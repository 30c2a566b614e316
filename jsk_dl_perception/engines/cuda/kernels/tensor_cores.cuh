// The instructions of compute capability 8.0 that convolve_tile.cuh needs. NVIDIA's PTX manual gives the layouts.

__device__ inline unsigned in_shared(const void* address) { return __cvta_generic_to_shared(address); }

// Start to copy 16 bytes to shared memory, or to zero them if there is no source.
__device__ inline void start_copy(void* target, const void* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(in_shared(target)), "l"(source), "r"(present ? 16 : 0));
}

__device__ inline void close_copies() { asm volatile("cp.async.commit_group;"); }

template <int UNFINISHED>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// A warp's 16 by 16 halves. Each lane names eight of them: row `lane % 16`, from column `lane / 16 * 8`.
__device__ inline void load_square(unsigned (&square)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(square[0]), "=r"(square[1]), "=r"(square[2]), "=r"(square[3])
               : "r"(in_shared(row)));
}

// Adds a square, times the transpose of eight rows of another.
__device__ inline void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned first, unsigned second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(first), "r"(second));
}
