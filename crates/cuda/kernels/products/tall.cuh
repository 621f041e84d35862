// Many or short rows times one token's f32 activations.
//
// A block is one warp, which brings 16 rows through shared memory as they are stored. Two lanes share a row, each
// with four of its chains.
#pragma once
#include <products/product.cuh>

template <class G>
struct Tall {
  // Of a step.
  static constexpr u32 COLS = G::BYTES == 4 && !G::GROUP ? 128 : 256, BYTES = COLS / G::UNIT * G::BYTES;
  // An odd number of 16-byte pieces keeps rows in different banks.
  static constexpr u32 PIECES = (BYTES + 15 + 4 + 15) / 16 | 1;
  // The activations, and then the rows. There are two.
  static constexpr u32 ROOM = COLS * sizeof(float) + 16 * PIECES * 16;
  static constexpr bool KNOWN = BYTES % 4 == 0;
};

// Rows are multiples of 32 wide. If units are of 32, they are multiples of 4 bytes long.
template <class G>
DEVICE void float_tall(const Product& p) {
  typedef Tall<G> T;
  Work work(p);
  if (!work.count) return;
  u32 own = lane() / 2, side = lane() % 2, steps = ceiling(p.cols, T::COLS);
  Row row = work.row(blockIdx.x * 16 + own);
  auto x_room = [&](u32 step) { return shared_memory() + step % 2 * T::ROOM; };
  auto row_room = [&](u32 step, u32 row) { return x_room(step) + T::COLS * sizeof(float) + row * T::PIECES * 16; };
  auto lead_of = [](const u8* data) { return G::GROUP ? (u32)(u64)data % 16 : 0; };
  // Eight lanes copy a row, so that a request takes whole lines of the cache.
  const u8* copied[4];
#pragma unroll
  for (u32 i = 0; i < 4; i++) copied[i] = work.row(blockIdx.x * 16 + i * 4 + lane() / 8).data;
  auto start_rows = [&](u32 step) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u8* from = copied[i] + step * T::BYTES;
      u32 lead = lead_of(from), len = lead + least(T::BYTES, work.row_bytes - step * T::BYTES), first = lane() % 8 * 16;
#pragma unroll
      for (u32 j = 0; j < T::BYTES + (G::GROUP ? 15 : 0); j += 128) {
        if (first + j < len) start_copy(row_room(step, i * 4 + lane() / 8) + first + j, from - lead + first + j);
      }
    }
  };
  // The second cache runs this many bytes ahead in each row.
  constexpr u32 AHEAD = 2048;
  auto prefetch_row = [&](u32 from, u32 to) {
#pragma unroll 1
    for (u32 i = from + side * 128; i < least(to, work.row_bytes); i += 256) prefetch(row.data + i);
  };
#pragma unroll 1
  for (u32 step = 0; step < least(2, steps); step++) start_rows(step);
  prefetch_row(2 * T::BYTES, AHEAD);
  float factor = work.factor();
  await_inputs();
  const u8* input = work.input(0);
  auto start_x = [&](u32 step) {
#pragma unroll
    for (u32 i = 0; i < T::COLS; i += 128) {
      u32 col = i + lane() * 4;
      if (step * T::COLS + col < p.cols) start_copy(x_room(step) + col * 4, input + (step * T::COLS + col) * 4);
    }
  };
  start_x(0), start_x(1);
  float4 sums = {};
#pragma unroll 1
  for (u32 step = 0; step < steps; step++) {
    u32 first = step * (T::COLS / 32), blocks = p.cols / 32 - first;
    float scales[2] = {};
    if constexpr (!G::GROUP && G::BYTES == 1) {
#pragma unroll
      for (u32 i = 0; i < 2; i++) scales[i] = tile_scale(p, row, factor, first + least(4 * i, blocks - 1));
    }
    finish_copies();
    sync_warp();
    if (step && step + 1 < steps) start_rows(step + 1), start_x(step + 1);
    prefetch_row(AHEAD + step * T::BYTES, AHEAD + (step + 1) * T::BYTES);
    u32 lead = lead_of(row.data + step * T::BYTES);
    const u8* base = row_room(step, own) + (lead & ~3);
    const float4* x = (const float4*)x_room(step) + side;
    auto add_block = [&](u32 b) {
      float4 quads[2][2];
#pragma unroll
      for (u32 i = 0; i < 2; i++) {
        if constexpr (G::GROUP) {
          Bytes<T::KNOWN> unit = {base, (T::KNOWN ? 0 : lead % 4) + (G::UNIT == 32 ? b * G::BYTES : 0)};
          Extras extras = {row.scales + (first + b) * G::PLANE, factor, p.grids};
          widen<G>(unit, G::UNIT == 32 ? 0 : b, side + 2 * i, extras, quads[i]);
        } else {
#pragma unroll
          for (u32 half = 0; half < 2; half++) {
            float4 weights = G::aligned(base, b * 32 + half * 16 + (side + 2 * i) * 4);
            quads[i][half] = G::BYTES == 1 ? scaled(weights, scales[b / 4]) : weights;
          }
        }
      }
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        float4 w = quads[i % 2][i / 2], v = x[b * 8 + i * 2];
        sums = {fused(w.x, v.x, sums.x), fused(w.y, v.y, sums.y), fused(w.z, v.z, sums.z), fused(w.w, v.w, sums.w)};
      }
    };
    // Two blocks between branches let one's reads hide behind the other's arithmetic.
#pragma unroll
    for (u32 b = 0; b < T::COLS / 32; b += 2) {
      if (G::UNIT != 256 && b >= blocks) break;
      add_block(b);
      float4 before = sums;
      add_block(b + 1);
      if (G::UNIT != 256 && b + 1 >= blocks) sums = before;
    }
  }
  float total = (sums.x + sums.y) + (sums.z + sums.w);
  total += exchange(total, 1);
  if (!side) work.write(0, blockIdx.x * 16 + own, total);
}
