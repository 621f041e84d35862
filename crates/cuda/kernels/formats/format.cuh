// What a weight format gives the kernels. `forebay_format` describes each layout.
#pragma once
#include <math.cuh>

// The bytes of a unit. If KNOWN, the compiler can tell the remainder by 4 of every offset.
template <bool KNOWN>
struct Bytes {
  // A multiple of 4.
  const u8* base;
  u32 offset;

  DEVICE u32 byte(u32 i) const { return base[offset + i]; }
  DEVICE u32 pair(u32 i) const { return *(const u16*)(base + offset + i); }
  DEVICE float half(u32 i) const { return from_half(pair(i)); }

  // Word number `index` from byte `i`. It may read four bytes too far.
  DEVICE u32 word(u32 i, u32 index = 0) const {
    u32 first = offset + i;
    const u32* words = (const u32*)(base + (first & ~3)) + index;
    return KNOWN && first % 4 == 0 ? words[0] : funnel(words[0], words[1], first * 8);
  }

  // Item `index` of a sequence of items of 1, 2 or 4 bits from byte `i`.
  DEVICE u32 field(u32 i, u32 width, u32 index) const {
    return byte(i + index * width / 8) >> (index * width % 8) & ((1 << width) - 1);
  }
};

// What a block needs besides its unit.
struct Extras {
  // Its entries in the scale plane.
  const u8* scales;
  float factor;
  // The codebooks of grids.cuh.
  u64 grids;
};

// A quarter of a block of 32 weights: for `t` from 0 to 3, weights `4t..` of each half.
struct Quad {
  u32 codes[2];
  float scales[2];
  float minimums[2];
};

// An integer format has `static Quad quad(Bytes unit, u32 part, u32 t, const Extras&)`, where `part` is the
// block's place in the unit. For the others, see floats.cuh.
template <u32 unit, u32 bytes, u32 group, bool minimum = false, u32 plane = 0>
struct Format {
  // The weights and the bytes in a unit.
  static constexpr u32 UNIT = unit, BYTES = bytes;
  // Weights that share a scale, or 0 if they are not integers.
  static constexpr u32 GROUP = group;
  static constexpr bool MINIMUM = minimum;
  // The bytes of scale plane for each block.
  static constexpr u32 PLANE = plane;
  // A quad has each code times this power of two.
  static constexpr float RAISED = 1;
};

// A code or a dot product of codes, from its sum with `ROUND_BITS + offset`. This is faster than a conversion.
template <class G>
DEVICE float lowered(u32 sum, float offset = 0) {
  return G::RAISED == 1 ? from_bits(sum) - (ROUND + offset) : fused(from_bits(sum), 1 / G::RAISED, -(ROUND + offset) / G::RAISED);
}

#define QUAD \
  template <class Unit> \
  static DEVICE Quad quad(Unit unit, u32 part, u32 t, const Extras& extras)

constexpr u32 ONES = 0x01010101;

// Subtracts `offset` from each byte, none of which is above 127.
DEVICE u32 less(u32 codes, u32 offset) { return (codes + (128 - offset) * ONES) ^ 0x80808080; }

// The low four bits, one in each byte.
DEVICE u32 spread(u32 bits) { return (bits & 15) * 0x00204081 & ONES; }

DEVICE float e8m0(u32 byte) { return from_bits(most(byte << 23, 1 << 22)); }

DEVICE float e4m3(u32 byte) { return from_e4m3s(byte).x; }

// The low nibble of each byte belongs to the first half, and the high one to the second. `first` and `second` are their
// codes in sequence.
DEVICE Quad split(u32 first, u32 second, float scale) {
  return {{permute(first, second, 0x6420), permute(first, second, 0x7531)}, {scale, scale}, {}};
}

// `IQ4_LEVELS` of `forebay_format`, which names their source.
DEVICE Quad iq4(u32 nibbles, float scale) {
  auto look_up = [](u32 low, u32 side) {
    return permute(permute(0xbfad9881, 0xf6eaddcf, low), permute(0x26190d01, 0x71594535, low), side);
  };
  u32 low = nibbles & 0x77777777, side = (nibbles >> 1 & 0x44444444) | 0x32103210;
  return split(look_up(low, side), look_up(low >> 16, side >> 16), scale);
}

// Its `FP4_DOUBLED` in seven bits, for four nibbles that lie `shift` bits up. Logic bounds the products of FP4, and this
// needs no mask: no entry has its top bit, so the table of the other sign gives 0. Doubling restores the sign.
DEVICE u32 fp4_codes(u32 nibbles, u32 shift) {
  return permute(0x03020100, 0x0c080604, nibbles >> shift) + permute(0x7d7e7f00, 0x74787a7c, (nibbles ^ 0x88888888) >> shift);
}
