// Integer weights times rounded activations, on tensor cores.
//
// A warp takes a chunk of 16 rows at a time. It copies their bytes to shared memory as they are stored, decodes
// them once into registers, and multiplies them by each eight tokens.
#pragma once
#include <products/product.cuh>
#include <rounded.cuh>

constexpr u32 WARPS = 8;

template <class G>
struct Stage {
  static constexpr u32 BYTES = CHUNK / G::UNIT * G::BYTES;
  // Copies begin at a sector. An odd number of 16-byte pieces keeps rows in different banks.
  static constexpr u32 PIECES = (BYTES + 31 + 4 + 15) / 16 | 1;
  static constexpr u32 ROOM = 16 * PIECES * 16;
  // Whether every chunk can begin at a word.
  static constexpr bool KNOWN = BYTES % 4 == 0;

  const Work& work;
  // This lane's rows, and the room for the first.
  Row rows[2];
  u8* room;
  // Whether rows must be moved to begin at a word.
  bool shifted;

  DEVICE Stage(const Work& work, u32 first_row)
      : work(work),
        rows{work.row(first_row + lane() / 4), work.row(first_row + lane() / 4 + 8)},
        room(shared_memory() + warp() * ROOM + lane() / 4 * PIECES * 16),
        shifted(KNOWN && G::BYTES % 4 && work.row_bytes % 4) {}

  DEVICE void start(u32 chunk) const {
    u32 len = least(BYTES, work.row_bytes - chunk * BYTES), t = lane() % 4;
#pragma unroll
    for (u32 r = 0; r < 2; r++) {
      const u8* from = rows[r].data + chunk * BYTES;
      u8* to = room + r * ROOM / 2;
      if (shifted) {
#pragma unroll 1
        for (u32 i = t; i < len; i += 4) to[i] = from[i];
      } else {
        u32 lead = (u32)(u64)from % 32;
#pragma unroll
        for (u32 i = 0; i < PIECES * 16; i += 64) {
          if (i + t * 16 < lead + len) start_copy(to + t * 16 + i, from - lead + t * 16 + i);
        }
      }
      if (G::PLANE) prefetch(rows[r].scales + chunk * 8 * G::PLANE);
    }
  }

  // Blocks past the row's end get scales of 0.
  DEVICE void decode(u32 chunk, float factor, Quad (&quads)[2][8]) const {
    u32 blocks = work.p.cols / 32 - chunk * 8;
#pragma unroll
    for (u32 r = 0; r < 2; r++) {
      u32 lead = shifted ? 0 : (u32)(u64)(rows[r].data + chunk * BYTES) % 32;
      const u8* base = room + r * ROOM / 2 + (lead & ~3);
#pragma unroll
      for (u32 b = 0; b < 8; b++) {
        Bytes<KNOWN> unit = {base, (KNOWN ? 0 : lead % 4) + (G::UNIT == 32 ? b * G::BYTES : 0)};
        Extras extras = {rows[r].scales + (chunk * 8 + b) * G::PLANE, factor, work.p.grids};
        quads[r][b] = G::quad(unit, G::UNIT == 32 ? 0 : b, lane() % 4, extras);
      }
    }
    if (G::UNIT == 32 && blocks < 8) {
#pragma unroll
      for (u32 i = 0; i < 16; i++) {
        Quad& quad = quads[i / 8][i % 8];
        if (i % 8 >= blocks) quad.scales[0] = quad.scales[1] = quad.minimums[0] = quad.minimums[1] = 0;
      }
    }
  }
};

// A lane's part of eight tokens' records: the codes of token `g`, and the scales of tokens `2t` and `2t + 1`.
struct Activations {
  uint4 codes[4];
  float4 scales[2][2];

  DEVICE Activations(const u8* own, const u8* even, const u8* odd) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      codes[i] = *(const uint4*)(own + lane() % 4 * 32 + i / 2 * 128 + i % 2 * 16);
      scales[i / 2][i % 2] = *(const float4*)((i / 2 ? odd : even) + CHUNK + i % 2 * 16);
    }
  }

  DEVICE float scale(u32 token, u32 block) const {
    float4 all = scales[token][block / 4];
    return block % 4 == 0 ? all.x : block % 4 == 1 ? all.y : block % 4 == 2 ? all.z : all.w;
  }
};

// One chunk's part of four results, as `multiply_32` orders them. A row of ones gives the sums that minimums need.
template <class G>
DEVICE float4 chunk_product(const Quad (&quads)[2][8], const Activations& x) {
  float part[4] = {};
#pragma unroll
  for (u32 b = 0; b < 8; b++) {
    uint4 both = x.codes[b / 2];
    u32 codes[2] = {b % 2 ? both.z : both.x, b % 2 ? both.w : both.y}, ones[2] = {ONES, ONES};
#pragma unroll
    for (u32 group = 0; group < 32 / G::GROUP; group++) {
      u32 dots[4], sums[4];
      if (G::GROUP == 32) {
        multiply_32(dots, quads[0][b].codes, quads[1][b].codes, codes, ROUND_BITS);
        if (G::MINIMUM) multiply_32(sums, ones, ones, codes, ROUND_BITS);
      } else {
        multiply_16(dots, quads[0][b].codes[group], quads[1][b].codes[group], codes[group], ROUND_BITS);
        if (G::MINIMUM) multiply_16(sums, ONES, ONES, codes[group], ROUND_BITS);
      }
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        const Quad& quad = quads[i / 2][b];
        float scale = x.scale(i % 2, b);
        part[i] = fused(lowered<G>(dots[i]), quad.scales[group] * scale, part[i]);
        if (G::MINIMUM) part[i] = fused(quad.minimums[group], -((from_bits(sums[i % 2]) - ROUND) * scale), part[i]);
      }
    }
  }
  return {part[0], part[1], part[2], part[3]};
}

DEVICE void add(float4& total, float4 part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}

DEVICE void write(const Work& work, u32 first_token, u32 first_row, float4 total) {
  u32 token = first_token + lane() % 4 * 2, row = first_row + lane() / 4;
  work.write(token, row, total.x);
  work.write(token + 1, row, total.y);
  work.write(token, row + 8, total.z);
  work.write(token + 1, row + 8, total.w);
}

// Up to eight tokens. `split` warps share 16 rows, each with a chunk of its own, and the first adds their parts.
template <class G>
DEVICE void integer_few(const Product& p) {
  Work work(p);
  if (!work.count) return;
  u32 own = warp() & (p.split - 1), first_row = quotient(blockIdx.x * WARPS + warp(), p.split) * 16;
  u32 chunks = ceiling(p.cols, CHUNK), own_chunks = first_row < p.rows ? chunks : 0;
  Stage<G> stage(work, first_row);
  if (own < own_chunks) stage.start(own);
  await_inputs();
  const u8 *codes = work.input(lane() / 4), *even = work.input(lane() % 4 * 2), *odd = work.input(lane() % 4 * 2 + 1);
  float factor = G::PLANE ? work.factor() : 1.0f;
  float4 total = {};
  for (u32 round = 0; round * p.split < chunks; round++) {
    u32 chunk = round * p.split + own;
    float4* parts = (float4*)(shared_memory() + WARPS * Stage<G>::ROOM) + round % 2 * WARPS * 32 + threadIdx.x;
    float4 part = {};
    if (chunk < own_chunks) {
      Activations x(codes + chunk * RECORD, even + chunk * RECORD, odd + chunk * RECORD);
      finish_copies();
      sync_warp();
      Quad quads[2][8];
      stage.decode(chunk, factor, quads);
      sync_warp();
      if (chunk + p.split < chunks) stage.start(chunk + p.split);
      part = chunk_product<G>(quads, x);
    }
    *parts = part;
    sync_block();
    if (own == 0) {
#pragma unroll 1
      for (u32 other = 0; other < p.split; other++) add(total, parts[other * 32]);
    }
  }
  if (own == 0) write(work, 0, first_row, total);
}

// Up to 64 tokens, and 16 rows for each warp.
template <class G>
DEVICE void integer_many(const Product& p) {
  // Keeps the tokens that a warp reads at once in different banks.
  constexpr u32 STRIDE = RECORD + 16;
  Work work(p);
  if (!work.count) return;
  u32 first_row = (blockIdx.x * WARPS + warp()) * 16, chunks = ceiling(p.cols, CHUNK);
  Stage<G> stage(work, first_row);
  stage.start(0);
  await_inputs();
  u8* records = shared_memory() + WARPS * Stage<G>::ROOM;
  u32 token = threadIdx.x / 4, t = lane() % 4;
  const u8* input = work.input(token) + t * 16;
  float factor = G::PLANE ? work.factor() : 1.0f;
  float4 totals[8] = {};
  for (u32 chunk = 0; chunk < chunks; chunk++) {
    finish_copies();
    sync_block();
    if (warp() * 8 < work.count) {
#pragma unroll
      for (u32 i = 0; i < RECORD; i += 64) {
        if (i + t * 16 < RECORD) start_copy(records + token * STRIDE + t * 16 + i, input + chunk * RECORD + i);
      }
    }
    Quad quads[2][8];
    stage.decode(chunk, factor, quads);
    finish_copies();
    sync_block();
    if (chunk + 1 < chunks) stage.start(chunk + 1);
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      if (i * 8 >= work.count) break;
      const u8* eight = records + i * 8 * STRIDE;
      Activations x(eight + lane() / 4 * STRIDE, eight + 2 * t * STRIDE, eight + (2 * t + 1) * STRIDE);
      add(totals[i], chunk_product<G>(quads, x));
    }
  }
#pragma unroll
  for (u32 i = 0; i < 8; i++) write(work, i * 8, first_row, totals[i]);
}
