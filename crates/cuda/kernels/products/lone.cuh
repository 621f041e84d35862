// Integer weights times one token's rounded activations. Tensor cores would spend most of their work on padding.
//
// A block copies `split` whole rows to shared memory, and each thread takes one chunk of one of them. If an expert has
// a few tokens, they take turns.
#pragma once
#include <products/product.cuh>
#include <rounded.cuh>

constexpr u32 LONE_THREADS = 128;

// Of the caches. A copy is quickest if both of its ends begin at one.
constexpr u32 LINE = 128;

// Rows have at most LONE_THREADS chunks. If the last is short, they are multiples of 8 bytes long.
template <class G>
DEVICE void integer_lone(const Product& p) {
  constexpr u32 BYTES = CHUNK / G::UNIT * G::BYTES, STRIDE = RECORD + 16;
  constexpr u32 ALIGNMENT = G::BYTES % 16 == 0 ? 16 : BYTES % 8 == 0 ? 8 : 4;
  constexpr bool KNOWN = BYTES % 4 == 0;
  Work work(p);
  if (!work.count) return;
  u32 chunks = ceiling(p.cols, CHUNK), first_row = blockIdx.x * p.split, rows = least(p.split, p.rows - first_row);
  float* parts = (float*)shared_memory();
  u8 *records = (u8*)(parts + LONE_THREADS), *room = records + ceiling(chunks * STRIDE, LINE) * LINE;
  Row first = work.row(first_row);
  u32 lead = (u32)(u64)first.data % LINE, len = lead + rows * work.row_bytes;
  // Chunks of 128 bytes would all begin in one bank, so they are moved apart.
  u32 gap = BYTES == 128 && p.cols % CHUNK == 0 ? 16 : 0;
#pragma unroll 4
  for (u32 i = threadIdx.x * 16; i < len; i += LONE_THREADS * 16) {
    start_passing_copy(room + i + i / 128 * gap, first.data - lead + i);
  }
  u32 row = quotient(threadIdx.x, chunks), chunk = threadIdx.x - row * chunks;
  const u8* scales = first.scales + row * (p.cols / 32 * G::PLANE) + chunk * 8 * G::PLANE;
  if (G::PLANE && row < rows) prefetch(scales);
  await_inputs();
#pragma unroll 1
  for (u32 token = 0; token < work.count; token++) {
    const u8* input = work.input(token);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < chunks * (RECORD / 16); i += LONE_THREADS) {
      start_copy(records + i * 16 + i / (RECORD / 16) * (STRIDE - RECORD), input + i * 16);
    }
    float factor = G::PLANE ? work.factor() : 1.0f, part = 0;
    finish_copies();
    sync_block();

    if (row < rows) {
      u32 start = lead + row * work.row_bytes + chunk * BYTES + threadIdx.x * gap, blocks = p.cols / 32 - chunk * 8;
      const u8* base = (const u8*)__builtin_assume_aligned(room + (start & ~(ALIGNMENT - 1)), ALIGNMENT);
      const u8* record = records + chunk * STRIDE;
#pragma unroll
      for (u32 b = 0; b < 8; b++) {
        Bytes<KNOWN> unit = {base, (KNOWN ? 0 : start % 4) + (G::UNIT == 32 ? b * G::BYTES : 0)};
        u32 dots[2] = {ROUND_BITS, ROUND_BITS}, sums[2] = {ROUND_BITS, ROUND_BITS};
        Quad quad;
#pragma unroll
        for (u32 t = 0; t < 4; t++) {
          quad = G::quad(unit, G::UNIT == 32 ? 0 : b, t, Extras{scales + b * G::PLANE, factor, p.grids});
          uint4 both = *(const uint4*)(record + b / 4 * 128 + t * 32 + b % 4 / 2 * 16);
#pragma unroll
          for (u32 half = 0; half < 2; half++) {
            u32 x = b % 2 ? (half ? both.w : both.z) : (half ? both.y : both.x), group = G::GROUP == 16 ? half : 0;
            dots[group] = dot_bytes(quad.codes[half], x, dots[group]);
            if (G::MINIMUM) sums[group] = dot_bytes(ONES, x, sums[group]);
          }
        }
        float scale = ((const float*)__builtin_assume_aligned(record + CHUNK, 16))[b], next = part;
#pragma unroll
        for (u32 group = 0; group < 32 / G::GROUP; group++) {
          next = fused(lowered<G>(dots[group]), quad.scales[group] * scale, next);
          if (G::MINIMUM) next = fused(quad.minimums[group], -((from_bits(sums[group]) - ROUND) * scale), next);
        }
        if (G::UNIT == CHUNK || b < blocks) part = next;
      }
    }
    parts[threadIdx.x] = part;
    sync_block();
    if (threadIdx.x >= rows) continue;
    float total = 0;
#pragma unroll 4
    for (u32 i = 0; i < chunks; i++) total += parts[threadIdx.x * chunks + i];
    work.write(token, first_row + threadIdx.x, total);
  }
}
