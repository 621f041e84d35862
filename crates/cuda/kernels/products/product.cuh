// What all matrix products share. `F` is the module's format.
#pragma once
#include <formats/floats.cuh>
#include <formats/grids.cuh>
#include <formats/nested.cuh>
#include <formats/small.cuh>
#include <tile.cuh>

typedef FORMAT F;

// `blockIdx.x` counts rows of the matrix, `y` tiles of tokens, and `z` runs.
struct Product {
  // The planes: addresses, or for experts offsets into a slot. An absent one is 0.
  u64 data, scales, factor;
  u64 grids;
  // Floats, or for the integer kernels records.
  u64 x;
  u64 out;
  // The rows of a run.
  u32 rows, cols;
  // Run `z` begins at row `first_row + z * run_rows` of planes that lie `z * run_bytes` further on.
  u32 first_row, run_rows, run_bytes;
  // In bytes: from one line of `x` to the next, and from one run's part of a line to the next.
  u32 x_stride, x_run;
  // In floats. The runs' results lie side by side.
  u32 out_stride;
  // The number of tokens, and those in a tile, unless the matrix is an expert's.
  u32 tokens, tile;
  // A choice reads line `choice / used` of `x`, and writes line `choice`.
  u32 used;
  u32 scale_kind;
  // How a kernel for few tokens shares out its block.
  u32 split, unused;
  Tiles experts;
};

// One row of the matrix.
struct Row {
  const u8* data;
  const u8* scales;
};

// A block's matrix and tokens. An expert's may be results of earlier kernels, which it then awaits.
struct Work {
  const Product& p;
  u64 base;
  u32 first, count, row_bytes;

  DEVICE Work(const Product& p) : p(p), base((u64)blockIdx.z * p.run_bytes), row_bytes(p.cols / F::UNIT * F::BYTES) {
    if (p.experts.source != NO_EXPERTS) {
      if (p.experts.source != LISTED) await_inputs();
      Tile tile = p.experts.tile();
      base += tile.slot, first = tile.first, count = tile.count;
    } else {
      first = blockIdx.y * p.tile, count = least(p.tile, p.tokens - first);
    }
  }

  DEVICE float factor() const { return p.factor ? read_scale(at<u8>(base + p.factor), p.scale_kind, 0) : 1.0f; }

  // Rows and tokens past the end read as the last.
  DEVICE Row row(u32 index) const {
    u64 row = p.first_row + blockIdx.z * p.run_rows + least(index, p.rows - 1);
    u64 scales = F::GROUP ? row * (p.cols / 32 * F::PLANE)
                          : row / Fp8::TILE * ceiling(p.cols, Fp8::TILE) * scale_bytes(p.scale_kind);
    return {at<u8>(base + p.data + row * row_bytes), at<u8>(base + p.scales + scales)};
  }

  DEVICE u32 line(u32 token) const {
    u32 index = first + least(token, count - 1);
    return p.experts.choice(index);
  }

  DEVICE const u8* input(u32 token) const {
    return at<u8>(p.x + (u64)(quotient(line(token), p.used)) * p.x_stride + blockIdx.z * p.x_run);
  }

  DEVICE void write(u32 token, u32 row, float result) const {
    if (token < count && row < p.rows) at<float>(p.out)[(u64)line(token) * p.out_stride + blockIdx.z * p.rows + row] = result;
  }
};

// The weights of a quad of an integer format. `unit` is the block's.
template <class G, class Unit>
DEVICE void widen(Unit unit, u32 part, u32 t, const Extras& extras, float4 (&out)[2]) {
  Quad quad = G::quad(unit, part, t, extras);
#pragma unroll
  for (u32 half = 0; half < 2; half++) {
    auto weight = [&](u32 i) {
      float code = lowered<G>(permute(quad.codes[half] ^ 0x80808080, ROUND_BITS, 0x7650 + i), 128);
      return G::MINIMUM ? code * quad.scales[half] - quad.minimums[half] : code * quad.scales[half];
    };
    out[half] = {weight(0), weight(1), weight(2), weight(3)};
  }
}

// Of a block of FP8 weights.
DEVICE float tile_scale(const Product& p, Row row, float factor, u32 block) {
  return p.scales ? read_scale(row.scales, p.scale_kind, block * 32 / Fp8::TILE) : factor;
}

DEVICE float4 scaled(float4 x, float scale) { return {x.x * scale, x.y * scale, x.z * scale, x.w * scale}; }

// The weights of a quad, as `View::decode_row` gives them, with padding past the row's end. It has no branch if
// `vector`, which says that rows are multiples of 4 wide, is a constant.
template <class G = F>
DEVICE void decode(const Product& p, Row row, float factor, u32 block, u32 t, bool vector, float4 (&out)[2]) {
  bool inside = block * 32 < p.cols;
  u32 read = inside ? block : 0;
  if constexpr (G::GROUP) {
    constexpr u32 PARTS = G::UNIT / 32;
    constexpr bool ALIGNED = G::BYTES % 4 == 0;
    const u8* unit = row.data + read / PARTS * G::BYTES;
    u32 lead = ALIGNED ? 0 : (u32)(u64)unit % 4;
    widen<G>(Bytes<ALIGNED>{unit - lead, lead}, read % PARTS, t, {row.scales + read * G::PLANE, factor, p.grids}, out);
  } else {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      out[half] = read_four<G>(row.data, block * 32 + half * 16 + t * 4, p.cols, vector, padding());
    }
    if constexpr (G::BYTES == 1) {
      float scale = tile_scale(p, row, factor, read);
      out[0] = scaled(out[0], scale), out[1] = scaled(out[1], scale);
    }
  }
  if (!inside) out[0] = out[1] = four(padding());
}
