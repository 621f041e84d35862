// Formats with a float for each weight. Each has `one` for any column, and `aligned` for four from a multiple of 4
// in rows that are multiples of 4 wide.
#pragma once
#include <formats/format.cuh>

// `forebay_format::Scale`.
enum ScaleKind : u32 { SCALE_F32, SCALE_BF16, SCALE_E8M0 };

DEVICE u32 scale_bytes(u32 kind) { return 4 >> kind; }

DEVICE float read_scale(const u8* plane, u32 kind, u32 index) {
  if (kind == SCALE_F32) return ((const float*)plane)[index];
  return kind == SCALE_BF16 ? from_bits((u32)((const u16*)plane)[index] << 16) : e8m0(plane[index]);
}

struct F32 : Format<1, 4, 0> {
  static DEVICE float one(const u8* row, u32 col) { return ((const float*)row)[col]; }
  static DEVICE float4 aligned(const u8* row, u32 col) { return *(const float4*)(row + col * 4); }
};

struct F16 : Format<1, 2, 0> {
  static DEVICE float one(const u8* row, u32 col) { return from_half(((const u16*)row)[col]); }
  static DEVICE float4 aligned(const u8* row, u32 col) {
    uint2 x = *(const uint2*)(row + col * 2);
    return {from_half(x.x), from_half(x.x >> 16), from_half(x.y), from_half(x.y >> 16)};
  }
};

struct Bf16 : Format<1, 2, 0> {
  static DEVICE float one(const u8* row, u32 col) { return from_bits((u32)((const u16*)row)[col] << 16); }
  static DEVICE float4 aligned(const u8* row, u32 col) {
    uint2 x = *(const uint2*)(row + col * 2);
    return {from_bits(x.x << 16), from_bits(x.x & 0xffff0000), from_bits(x.y << 16), from_bits(x.y & 0xffff0000)};
  }
};

// Before its scale: one for each tile, or else the tensor's factor.
struct Fp8 : Format<1, 1, 0> {
  static constexpr u32 TILE = 128;

  static DEVICE float one(const u8* row, u32 col) { return e4m3(row[col]); }
  static DEVICE float4 aligned(const u8* row, u32 col) { return from_e4m3s(*(const u32*)(row + col)); }
};

// Columns `col..col + 4` of a row of `cols`, with `beyond` past its end. `vector` allows `aligned`, and
// several reads overlap only if it is a constant.
template <class F>
DEVICE float4 read_four(const u8* row, u32 col, u32 cols, bool vector, float beyond) {
  if (vector) {
    float4 x = F::aligned(row, col < cols ? col : 0);
    return col < cols ? x : four(beyond);
  }
  auto one = [&](u32 i) { return i < cols ? F::one(row, i) : beyond; };
  return {one(col), one(col + 1), one(col + 2), one(col + 3)};
}
