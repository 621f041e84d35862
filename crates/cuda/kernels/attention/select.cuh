// The indexer: a score for each entry, and then the best of them.
#pragma once
#include <attention/span.cuh>

// `blockIdx.x` counts rows from `first_row`.
struct Selection {
  u64 places, queries, weights, out;
  // `most_entries` for each row of the launch.
  u64 scores;
  u32 heads, width;
  // 0 if the weights are a param.
  u32 weights_width;
  // The log's offset in a page, and the logarithm of its stride.
  u32 offset, shift;
  u32 log_bytes, vector;
  u32 count, first_row, most_entries;
};

// `blockIdx.y` counts spans. A row that chooses all its entries needs no scores.
DEVICE void score_entries(const Selection& p) {
  Span<4>& shared = *(Span<4>*)shared_memory();
  u64 row = p.first_row + blockIdx.x;
  Place place = at<Place>(p.places)[row];
  u32 entries = (place.position + 1) >> p.shift, start = blockIdx.y * SPAN;
  await_inputs();
  if (entries <= p.count || start >= entries) return;
  u32 count = least(SPAN, entries - start);
  if (threadIdx.x < count) {
    shared.rows[0][threadIdx.x] = entry_address(place, p.offset, p.shift, p.width * p.log_bytes, start + threadIdx.x);
  }
  sync_block();
  float score = 0;
  for (u32 first = 0; first < p.heads; first += 32) {
    u32 heads = least(32, p.heads - first);
    const float* queries = at<float>(p.queries) + (row * p.heads + first) * p.width;
    float dots[4][2];
    shared.scores(queries, heads, count, Storage{p.log_bytes == 2, p.vector != 0}, p.width, dots);
#pragma unroll
    for (u32 i = 0; i < 8; i++) shared.weights[warp() * 4 + i / 2][lane() + i % 2 * 32] = dots[i / 2][i % 2];
    sync_block();
    if (threadIdx.x >= count) continue;
    const float* weights = at<float>(p.weights) + row * p.weights_width + first;
    in_batches<32>(heads, [&](u32 h) { return weights[h]; }, [&](float weight, u32 h) {
      score = fused(larger(shared.weights[h][threadIdx.x], 0.0f), weight, score);
    });
  }
  if (threadIdx.x < count) at<float>(p.scores)[(u64)blockIdx.x * p.most_entries + start + threadIdx.x] = score;
}

// The sum of `x` over the block's earlier threads, and over all. `sums` has room for each warp.
DEVICE uint2 scan(u32 x, u32* sums) {
  u32 through = x;
#pragma unroll
  for (u32 apart = 1; apart < 32; apart *= 2) {
    u32 other = shuffle(through, lane() - least(lane(), apart));
    if (lane() >= apart) through += other;
  }
  sync_block();
  if (lane() == 31) sums[warp()] = through;
  sync_block();
  uint2 result = {through - x, 0};
  for (u32 other = 0; other < blockDim.x / 32; other++) {
    result = {result.x + (other < warp() ? sums[other] : 0), result.y + sums[other]};
  }
  return result;
}

// Finds the lowest rank that is chosen, a byte at a time, and then lists the ids in order. It has 256 threads or more.
DEVICE void choose_entries(const Selection& p) {
  u64 row = p.first_row + blockIdx.x;
  u32 entries = (at<Place>(p.places)[row].position + 1) >> p.shift, *out = at<u32>(p.out) + row * p.count;
  await_inputs();
  if (entries <= p.count) {
    for (u32 i = threadIdx.x; i < p.count; i += blockDim.x) out[i] = i < entries ? i : ~0u;
    return;
  }
  const float* scores = at<float>(p.scores) + (u64)blockIdx.x * p.most_entries;
  u32 *counts = (u32*)shared_memory(), *sums = counts + 256, *found = sums + 32;
  // The rank's bytes so far, and how many are to be chosen among those that begin with them.
  u32 lowest = 0, wanted = p.count;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    sync_block();
#pragma unroll 4
    for (u32 i = threadIdx.x; i < entries; i += blockDim.x) {
      u32 rank = rank_of(scores[i]) >> shift;
      if (rank >> 8 == lowest) atomic_add(counts + (255 - rank % 256), 1);
    }
    sync_block();
    u32 own = threadIdx.x < 256 ? counts[threadIdx.x] : 0, above = scan(own, sums).x;
    if (above < wanted && wanted <= above + own) found[0] = lowest << 8 | (255 - threadIdx.x), found[1] = wanted - above;
    sync_block();
    lowest = found[0], wanted = found[1];
  }
  // Each thread lists a run of entries.
  u32 len = ceiling(entries, blockDim.x), start = least(entries, threadIdx.x * len), end = least(entries, start + len);
  u32 higher = 0, equal = 0;
  for (u32 i = start; i < end; i++) higher += rank_of(scores[i]) > lowest, equal += rank_of(scores[i]) == lowest;
  equal = scan(equal, sums).x;
  u32 place = scan(higher, sums).x + least(equal, wanted);
  for (u32 i = start; i < end; i++) {
    u32 rank = rank_of(scores[i]);
    if (rank > lowest || (rank == lowest && equal++ < wanted)) out[place++] = i;
  }
}
