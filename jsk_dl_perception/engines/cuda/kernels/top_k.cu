// Top-k: short runs of keys are sorted, and then merged until one is left. No kernel depends on the order in which its
// threads run.

// compiler/operators/top_k.py has the same numbers.
constexpr int SORTED_RUN = 1024;
constexpr int MERGED_RUNS = 8;

// Sort the keys that a block of SORTED_RUN / 2 threads has put into shared memory, by a bitonic sort, and write them.
__device__ inline void sort_run(RankKey (&keys)[SORTED_RUN], RankKey* run) {
  for (int length = 2; length <= SORTED_RUN; length *= 2) {
    for (int distance = length / 2; distance > 0; distance /= 2) {
      __syncthreads();
      const int near = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
      const RankKey near_key = keys[near];
      const RankKey far_key = keys[near + distance];
      if ((near_key < far_key) == ((near & length) == 0)) {
        keys[near] = far_key;
        keys[near + distance] = near_key;
      }
    }
  }
  __syncthreads();
  for (int place = threadIdx.x; place < SORTED_RUN; place += blockDim.x) run[place] = keys[place];
}

// Write the keys of rows of `count` scores, in sorted runs. A `sign` of -1 makes the smallest score the best.
// NaN comes first either way, since a broken network would otherwise look like one that sees nothing.
extern "C" __global__ void top_k_sort(Batched<RankKey> runs, Batched<const float> scores, int count, float sign) {
  __shared__ RankKey keys[SORTED_RUN];
  const int run_count = (count + SORTED_RUN - 1) / SORTED_RUN;
  const int row = blockIdx.x / run_count;
  for (int place = threadIdx.x; place < SORTED_RUN; place += blockDim.x) {
    const int index = blockIdx.x % run_count * SORTED_RUN + place;
    const float score = sign * scores[row * count + min(index, count - 1)];
    // The bits of a positive NaN lie above those of infinity.
    keys[place] = index < count ? rank_key(score == score ? score : __uint_as_float(~SIGN_BIT), index, true) : 0;
  }
  sort_run(keys, &runs[blockIdx.x * SORTED_RUN]);
}

// Merge each MERGED_RUNS runs into one, cut to `merged_length`. Runs that the last group lacks count as padding.
// One thread takes one key, whose place is the number of better ones, which it finds by binary search.
// Each row has `run_count` runs and `row_blocks` blocks of its own.
extern "C" __global__ void top_k_merge(Batched<RankKey> batch_merged, Batched<const RankKey> batch_runs,
                                       int run_count, int run_length, int merged_length, int row_blocks) {
  const int row = blockIdx.x / row_blocks;
  const int index = thread_index() - row * row_blocks * blockDim.x;
  RankKey* merged = &batch_merged[row * ((run_count + MERGED_RUNS - 1) / MERGED_RUNS) * merged_length];
  const int own_run = index / run_length;
  const int own_place = index % run_length;
  const int group = own_run / MERGED_RUNS;
  const int first_run = group * MERGED_RUNS;
  if (first_run >= run_count || own_place >= merged_length) return;
  if (own_run >= run_count) {
    const int place = (own_run - first_run) * run_length + own_place;
    if (place < merged_length) merged[group * merged_length + place] = 0;
    return;
  }
  const RankKey* __restrict__ runs = &batch_runs[row * run_count * run_length];
  const RankKey key = runs[index];
  // The searches go in step, so that their loads overlap.
  int better[MERGED_RUNS] = {};
  int step = 1;
  while (2 * step <= run_length) step *= 2;
  for (; step > 0; step /= 2) {
    UNROLLED(other, MERGED_RUNS) {
      const int run = first_run + other;
      const int probe = better[other] + step;
      const RankKey found = runs[min(run, run_count - 1) * run_length + min(probe, run_length) - 1];
      // Only padding has equal keys. That of an earlier run goes first.
      const bool is_better = found > key || (found == key && run < own_run);
      if (is_better && probe <= run_length && run < run_count) better[other] = probe;
    }
  }
  int place = own_place;
  UNROLLED(other, MERGED_RUNS) place += first_run + other == own_run ? 0 : better[other];
  if (place < merged_length) merged[group * merged_length + place] = key;
}
