// Gated DeltaNet.
#include <step.cuh>

// `blockIdx.x` counts sequences, `y` heads, and `z` each 32 columns of a head's cell.
struct Delta {
  u64 places;
  // Each sequence's first row.
  u64 starts;
  u64 queries, keys, values, decay, beta, out;
  // In a block, in floats.
  u32 cell;
  u32 heads, key_heads, key_width, value_width;
  u32 cyclic;
  // The positions that shared memory holds at a time.
  u32 batch, unused;
};

// The block keeps its columns of the cell in shared memory and brings in the positions. Its first warp goes through
// them, with a column for each lane.
KERNEL(delta_rule, Delta, 256, 1) {
  u32 first_row = at<u32>(p.starts)[blockIdx.x], head = blockIdx.y, warps = blockDim.x / 32;
  Place place = at<Place>(p.places)[first_row];
  u32 key_head = p.cyclic ? head % p.key_heads : head / (p.heads / p.key_heads), quads = ceiling(p.key_width, 4);
  u32 col = blockIdx.z * 32 + lane();
  bool inside = col < p.value_width;
  float* cell = at<float>(place.block) + p.cell + (u64)head * p.key_width * p.value_width + col;
  float4* state = (float4*)shared_memory() + lane();
  // For each position: the key, the query, 32 values, the decay and beta.
  float* staged = (float*)shared_memory() + quads * 128;
  u32 stride = quads * 8 + 36;

  auto read_cell = [&](u32 i) {
    u32 first = (i * warps + warp()) * 4;
    auto entry = [&](u32 k) { return inside && k < p.key_width ? cell[k * p.value_width] : 0.0f; };
    return float4{entry(first), entry(first + 1), entry(first + 2), entry(first + 3)};
  };
  auto put_cell = [&](float4 entries, u32 i) { state[(i * warps + warp()) * 32] = entries; };
  in_batches<4>((quads + warps - 1 - warp()) / warps, read_cell, put_cell);
  await_inputs();
  for (u32 done = 0; done < place.end - place.start; done += p.batch) {
    u32 count = least(p.batch, place.end - place.start - done);
    for (u32 i = warp(); i < count; i += warps) {
      u64 row = first_row + done + i, key = (row * p.key_heads + key_head) * p.key_width, line = row * p.heads + head;
      float* to = staged + i * stride;
      float value = inside ? at<float>(p.values)[line * p.value_width + col] : 0.0f;
      float factor = at<float>(lane() ? p.beta : p.decay)[line];
      auto read = [&](u32 index) {
        u32 k = index * 32 + lane();
        return k < p.key_width ? float2{at<float>(p.keys)[key + k], at<float>(p.queries)[key + k]} : float2{};
      };
      in_batches<4>((quads * 4 + 31 - lane()) / 32, read, [&](float2 pair, u32 index) {
        to[index * 32 + lane()] = pair.x, to[quads * 4 + index * 32 + lane()] = pair.y;
      });
      to[quads * 8 + lane()] = value;
      if (lane() < 2) to[quads * 8 + 32 + lane()] = factor;
    }
    sync_block();
    for (u32 i = 0; i < count && !warp(); i++) {
      const float4 *keys = (const float4*)(staged + i * stride), *queries = keys + quads;
      const float* tail = (const float*)(queries + quads);
      float decay = tail[32], correction = 0, out = 0;
#pragma unroll 8
      for (u32 quad = 0; quad < quads; quad++) {
        float4 s = state[quad * 32], k = keys[quad];
        correction = fused(s.y * decay, k.y, fused(s.x * decay, k.x, correction));
        correction = fused(s.w * decay, k.w, fused(s.z * decay, k.z, correction));
      }
      correction = (tail[lane()] - correction) * tail[33];
      // Reading ahead of the stores, which the compiler cannot know to be apart.
      float4 next[3] = {state[0], keys[0], queries[0]};
#pragma unroll 4
      for (u32 quad = 0; quad < quads; quad++) {
        float4 s = next[0], k = next[1], q = next[2];
        u32 ahead = least(quad + 1, quads - 1);
        next[0] = state[ahead * 32], next[1] = keys[ahead], next[2] = queries[ahead];
#define ADVANCED(c) fused(correction, k.c, s.c * decay)
        state[quad * 32] = s = {ADVANCED(x), ADVANCED(y), ADVANCED(z), ADVANCED(w)};
        out = fused(s.w, q.w, fused(s.z, q.z, fused(s.y, q.y, fused(s.x, q.x, out))));
      }
      if (inside) at<float>(p.out)[((u64)(first_row + done + i) * p.heads + head) * p.value_width + col] = out;
    }
    sync_block();
  }
#pragma unroll 8
  for (u32 k = warp(); k < p.key_width && inside; k += warps) cell[k * p.value_width] = ((float*)&state[k / 4 * 32])[k % 4];
}
