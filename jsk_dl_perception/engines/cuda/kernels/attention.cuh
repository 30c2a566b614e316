// Fused attention on tensor cores: the body of a generated kernel. A block of four warps takes 64 queries of one head
// through all keys, a slab at a time, and rescales its sums whenever a query's largest logit grows. So the logits
// never reach memory. They, the softmax and the sums are FP32.

// What the compiler knows about one query and one key of a head. Each row is contiguous, and aligned to 16 bytes.
struct AttentionTerms {
  const half_t *query, *key, *value;
  int output_offset;
  float mask;  // is added to the logit
};

// Start to copy SLAB rows to shared memory. What lies past the last row or column becomes zero.
template <int ROWS, int DEPTH, int SLAB, int PITCH, typename Row>
__device__ inline void prefetch_rows(Packed8<half_t> (&slab)[SLAB][PITCH], int first_row, Row address_of) {
  constexpr int CHUNKS = PITCH - 1;
  UNROLLED(pass, (SLAB * CHUNKS + 127) / 128) {
    const int row = (pass * 128 + threadIdx.x) / CHUNKS;
    const int chunk = (pass * 128 + threadIdx.x) % CHUNKS;
    const half_t* source = address_of(min(first_row + row, ROWS - 1)) + min(chunk * 8, DEPTH - 8);
    if (row < SLAB) cp_async(&slab[row][chunk], source, first_row + row < ROWS && chunk * 8 < DEPTH);
  }
}

// `terms` is a lambda from a head, a query and a key to their AttentionTerms. Both depths are multiples of 8.
// A query whose keys are all masked with minus infinity gets NaN, or else zeros.
template <int QUERIES, int KEYS, int KEY_DEPTH, int VALUE_DEPTH, bool ZERO_IF_ALL_MASKED, typename Terms>
__device__ inline void attention(half_t* target, float scale, Terms terms) {
  constexpr int KEY_STEPS = (KEY_DEPTH + 15) / 16;
  constexpr int VALUE_STEPS = (VALUE_DEPTH + 15) / 16;
  // Two slabs must fit into the 48 KiB that a block gets without asking.
  constexpr int SLAB = KEY_STEPS + VALUE_STEPS <= 10 ? 64 : 32;
  // An odd number of 16-byte chunks in a row puts eight neighbouring rows into different banks.
  __shared__ Packed8<half_t> keys[2][SLAB][2 * KEY_STEPS + 1];
  __shared__ Packed8<half_t> values[2][SLAB][2 * VALUE_STEPS + 1];
  const float minus_infinity = __uint_as_float(0xff800000u);

  constexpr int HEAD_BLOCKS = (QUERIES + 63) / 64;
  const int head = blockIdx.x / HEAD_BLOCKS;
  const int lane = threadIdx.x % 32;
  // In each 16 by 8 sums, a thread has two neighbouring columns of an upper and a lower row: `cell / 2` is the row.
  // Four neighbouring threads share those rows.
  const int upper_query = blockIdx.x % HEAD_BLOCKS * 64 + threadIdx.x / 32 * 16 + lane / 4;
  const int own_column = lane % 4 * 2;
  const auto own_query = [=](int lower) { return min(upper_query + 8 * lower, QUERIES - 1); };

  const auto prefetch = [&](int first_key, int stage) {
    prefetch_rows<KEYS, KEY_DEPTH>(keys[stage], first_key, [&](int key) { return terms(head, 0, key).key; });
    prefetch_rows<KEYS, VALUE_DEPTH>(values[stage], first_key, [&](int key) { return terms(head, 0, key).value; });
    cp_async_commit();
  };
  prefetch(0, 0);

  unsigned queries[KEY_STEPS][4];
  UNROLLED(step, KEY_STEPS) UNROLLED(quarter, 4) {
    const int column = step * 16 + quarter / 2 * 8;
    const half_t* pair = terms(head, own_query(quarter % 2), 0).query + column + own_column;
    queries[step][quarter] = column < KEY_DEPTH ? *reinterpret_cast<const unsigned*>(pair) : 0;
  }

  float sums[2 * VALUE_STEPS][4] = {};
  float largest[2] = {minus_infinity, minus_infinity};
  float totals[2] = {};
  _Pragma("unroll 1") for (int first_key = 0, stage = 0; first_key < KEYS; first_key += SLAB, stage ^= 1) {
    cp_async_wait<0>();
    // All of this slab has come, and nobody reads the last one any more.
    __syncthreads();
    if (first_key + SLAB < KEYS) prefetch(first_key + SLAB, stage ^ 1);

    float logits[SLAB / 8][4] = {};
    UNROLLED(step, KEY_STEPS) UNROLLED(group, SLAB / 16) {
      unsigned fragment[4];
      ldmatrix(fragment, &keys[stage][group * 16 + lane % 16][2 * step + lane / 16]);
      UNROLLED(half, 2) mma(logits[2 * group + half], queries[step], fragment[half], fragment[half + 2]);
    }
    const auto scale_and_mask = [&](bool is_whole_slab) {
      UNROLLED(group, SLAB / 8) UNROLLED(cell, 4) {
        const int key = first_key + group * 8 + own_column + cell % 2;
        float& logit = logits[group][cell];
        const bool is_inside = is_whole_slab || key < KEYS;
        logit = is_inside ? logit * scale + terms(head, own_query(cell / 2), key).mask : minus_infinity;
      }
    };
    first_key + SLAB <= KEYS ? scale_and_mask(true) : scale_and_mask(false);

    // The logits become weights. fmaxf drops a NaN, but that logit's own weight carries it into the sums.
    UNROLLED(lower, 2) {
      float maximum = largest[lower];
      UNROLLED(index, SLAB / 4) maximum = fmaxf(maximum, logits[index / 2][2 * lower + index % 2]);
      maximum = across_lanes<2>(maximum, [](float a, float b) { return fmaxf(a, b); });
      const float shift = maximum == minus_infinity ? 0.0f : maximum;
      const float decay = __expf(largest[lower] - shift);
      largest[lower] = maximum;
      totals[lower] *= decay;
      UNROLLED(index, 4 * VALUE_STEPS) sums[index / 2][2 * lower + index % 2] *= decay;
      UNROLLED(index, SLAB / 4) {
        float& weight = logits[index / 2][2 * lower + index % 2];
        weight = __expf(weight - shift);
        totals[lower] += weight;
      }
    }

    UNROLLED(group, SLAB / 16) {
      unsigned weights[4];
      UNROLLED(quarter, 4) {
        const float* pair = &logits[2 * group + quarter / 2][quarter % 2 * 2];
        weights[quarter] = pack_halves(pair[0], pair[1]);
      }
      UNROLLED(step, VALUE_STEPS) {
        unsigned fragment[4];
        ldmatrix_transposed(fragment, &values[stage][group * 16 + lane % 16][2 * step + lane / 16]);
        UNROLLED(half, 2) mma(sums[2 * step + half], weights, fragment[2 * half], fragment[2 * half + 1]);
      }
    }
  }

  UNROLLED(lower, 2) {
    const float total = across_lanes<2>(totals[lower], [](float a, float b) { return a + b; });
    const float factor = ZERO_IF_ALL_MASKED && total == 0.0f ? 0.0f : 1.0f / total;
    half_t* row = target + terms(head, own_query(lower), 0).output_offset + own_column;
    UNROLLED(group, VALUE_DEPTH / 8) {
      const unsigned pair = pack_halves(sums[group][2 * lower] * factor, sums[group][2 * lower + 1] * factor);
      if (upper_query + 8 * lower < QUERIES) *reinterpret_cast<unsigned*>(row + group * 8) = pair;
    }
  }
}
