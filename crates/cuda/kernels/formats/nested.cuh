// Formats of 256 weights with a code for each, whose groups have small integer scales under an f16 factor.
#pragma once
#include <formats/format.cuh>

// Each 32 bytes from byte `i` serve four parts, the first in their lowest bits.
template <class Unit>
DEVICE u32 bit_pairs(Unit unit, u32 i, u32 part, u32 half, u32 t) {
  return unit.word(i, part / 4 * 8 + half * 4 + t) >> (part % 4 * 2) & 3 * ONES;
}

// Q4_K, or Q5_K with its fifth bits at byte 16.
template <bool FIFTH, class Unit>
DEVICE Quad with_minimum(Unit unit, u32 part, u32 t) {
  u32 scales = unit.word(4), minimums = unit.word(8), low = unit.word(12);
  scales = part < 4 ? scales & 63 * ONES : (low & 15 * ONES) | (scales >> 2 & 48 * ONES);
  minimums = part < 4 ? minimums & 63 * ONES : (low >> 4 & 15 * ONES) | (minimums >> 2 & 48 * ONES);
  Quad quad;
#pragma unroll
  for (u32 half = 0; half < 2; half++) {
    quad.codes[half] = unit.word(FIFTH ? 48 : 16, part / 2 * 8 + half * 4 + t) >> (part % 2 * 4) & 15 * ONES;
    if (FIFTH) quad.codes[half] |= (unit.word(16, half * 4 + t) >> part & ONES) << 4;
    quad.scales[half] = unit.half(0) * (float)(scales >> (part % 4 * 8) & 255);
    quad.minimums[half] = unit.half(2) * (float)(minimums >> (part % 4 * 8) & 255);
  }
  return quad;
}

struct Q2K : Format<256, 84, 16, true> {
  QUAD {
    Quad quad;
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      u32 both = unit.byte(part * 2 + half);
      quad.codes[half] = bit_pairs(unit, 16, part, half, t);
      quad.scales[half] = unit.half(80) * (float)(both & 15);
      quad.minimums[half] = unit.half(82) * (float)(both >> 4);
    }
    return quad;
  }
};

struct Q3K : Format<256, 110, 16> {
  QUAD {
    Quad quad = {};
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      u32 group = part * 2 + half, third = unit.word(0, half * 4 + t) >> part & ONES;
      u32 low = unit.byte(96 + group % 8) >> (group / 8 * 4) & 15;
      u32 high = unit.byte(104 + group % 4) >> (group / 4 * 2) & 3;
      quad.codes[half] = less(bit_pairs(unit, 32, part, half, t) | third << 2, 4);
      quad.scales[half] = unit.half(108) * (float)((int)(low | high << 4) - 32);
    }
    return quad;
  }
};

struct Q4K : Format<256, 144, 32, true> {
  QUAD { return with_minimum<false>(unit, part, t); }
};

struct Q5K : Format<256, 176, 32, true> {
  QUAD { return with_minimum<true>(unit, part, t); }
};

struct Q6K : Format<256, 210, 16> {
  // In a byte's highest bits, a code is centred by turning one bit over.
  static constexpr float RAISED = 4;

  QUAD {
    Quad quad = {};
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      u32 low = unit.word(0, part / 4 * 16 + part % 2 * 8 + half * 4 + t);
      u32 high = unit.word(128, part / 4 * 8 + half * 4 + t) << (6 - part % 4 * 2);
      quad.codes[half] = ((part % 4 < 2 ? low << 2 : low >> 2) & 60 * ONES) ^ ((high & 192 * ONES) ^ 128 * ONES);
      quad.scales[half] = unit.half(208) * (float)(signed char)unit.byte(192 + part * 2 + half);
    }
    return quad;
  }
};

struct Iq4Xs : Format<256, 136, 32> {
  QUAD {
    int scale = (int)(unit.field(4, 4, part) | unit.field(2, 2, part) << 4) - 32;
    return iq4(unit.word(8, part * 4 + t), unit.half(0) * (float)scale);
  }
};
