// The PTX instructions of the tensor-core kernels, from compute capability 8.0. NVIDIA's manual gives the layouts.

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The shared memory whose size the launch gives. It may exceed the 48 KiB of a declared array.
__device__ inline void* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// Start to copy 16 bytes to shared memory, or to zero them if the source is not valid.
__device__ inline void cp_async(void* target, const void* source, bool is_valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(source), "r"(is_valid ? 16 : 0));
}

// The same for bytes that no block on this multiprocessor is likely to read again soon.
__device__ inline void cp_async_past_l1(void* target, const void* source, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(source), "r"(is_valid ? 16 : 0));
}

// Make a group of the copies that this thread has started since the last group.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

// Wait until no more than the newest PENDING groups are unfinished.
template <int PENDING>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Load a warp's fragment of 16 by 16 halves. Each lane points at eight: row `lane % 16`, from column `lane / 16 * 8`.
__device__ inline void ldmatrix(unsigned (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row)));
}

// The same, but each of the fragment's four blocks of 8 by 8 is transposed.
__device__ inline void ldmatrix_transposed(unsigned (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row)));
}

// Round two neighbours of a fragment to FP16.
__device__ inline unsigned pack_halves(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Add to `sums` the product of the fragment `a` with the transpose of eight rows, `b0` and `b1`, of another.
__device__ inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Hopper's `wgmma` is an asynchronous `mma` of four warps, which reads its second operand from shared memory. It has an
// operand for each sum, so compiler/tiles.py writes it for each width. These go with it.

// Describe that operand to it: rows of 16 halves, in blocks of 8 rows by 16 bytes. A group of eight rows starts
// every `group_bytes`. Its two blocks follow each other, or else its rows are 128 bytes long and swizzled.
__device__ inline unsigned long long wgmma_descriptor(const void* start, unsigned group_bytes, bool is_swizzled) {
  const unsigned low = (shared_address(start) & 0x3ffff) / 16 | (is_swizzled ? 1 : 8) << 16;
  const unsigned high = group_bytes / 16 | is_swizzled << 30;
  return static_cast<unsigned long long>(high) << 32 | low;
}

// Make this thread's finished copies visible to it.
__device__ inline void show_copies_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Make the registers that have been written visible to it.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Return a sum, which the compiler must not read before the wait.
__device__ inline float after_wgmma(float sum) {
  asm volatile("" : "+f"(sum)::"memory");
  return sum;
}
