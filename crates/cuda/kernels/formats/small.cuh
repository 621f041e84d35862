// Formats whose unit is one block of 32 weights.
#pragma once
#include <formats/format.cuh>

// Split nibbles, each under a fifth bit. Those are in sequence.
DEVICE Quad five_bits(u32 nibbles, u32 fifth, u32 t, float scale, float minimum) {
  u32 first = (nibbles & 15 * ONES) | spread(fifth >> 4 * t) << 4;
  u32 second = (nibbles >> 4 & 15 * ONES) | spread(fifth >> (16 + 4 * t)) << 4;
  return {{first, second}, {scale, scale}, {minimum, minimum}};
}

DEVICE Quad centred(Quad quad, u32 offset) {
  quad.codes[0] = less(quad.codes[0], offset);
  quad.codes[1] = less(quad.codes[1], offset);
  return quad;
}

// FP4 weights `4t..` of those from byte `i`. Whole words, since the compiler joins their reads.
template <class Unit>
DEVICE u32 in_sequence(Unit unit, u32 i, u32 t) {
  return 2 * fp4_codes(unit.word(i, t / 2), t % 2 * 16);
}

struct Fp4 : Format<32, 16, 32, false, 1> {
  static constexpr float RAISED = 2;
  QUAD {
    float scale = e8m0(extras.scales[0]) * 0.5f;
    return {{in_sequence(unit, 0, t), in_sequence(unit, 8, t)}, {scale, scale}, {}};
  }
};

struct Nvfp4 : Format<32, 16, 16, false, 2> {
  static constexpr float RAISED = 2;
  QUAD {
    return {{in_sequence(unit, 0, t), in_sequence(unit, 8, t)},
            {e4m3(extras.scales[0]) * extras.factor * 0.5f, e4m3(extras.scales[1]) * extras.factor * 0.5f},
            {}};
  }
};

struct Mxfp4 : Format<32, 17, 32> {
  static constexpr float RAISED = 2;
  QUAD {
    u32 nibbles = unit.word(1, t);
    return split(2 * fp4_codes(nibbles, 0), 2 * fp4_codes(nibbles, 16), e8m0(unit.byte(0)) * 0.5f);
  }
};

struct Iq4Nl : Format<32, 18, 32> {
  QUAD { return iq4(unit.word(2, t), unit.half(0)); }
};

struct Q4_0 : Format<32, 18, 32> {
  QUAD { return centred(five_bits(unit.word(2, t), 0, t, unit.half(0), 0), 8); }
};

struct Q4_1 : Format<32, 20, 32, true> {
  QUAD { return five_bits(unit.word(4, t), 0, t, unit.half(0), -unit.half(2)); }
};

struct Q5_0 : Format<32, 22, 32> {
  QUAD { return centred(five_bits(unit.word(6, t), unit.word(2), t, unit.half(0), 0), 16); }
};

struct Q5_1 : Format<32, 24, 32, true> {
  QUAD { return five_bits(unit.word(8, t), unit.word(4), t, unit.half(0), -unit.half(2)); }
};

struct Q8_0 : Format<32, 34, 32> {
  QUAD { return {{unit.word(2, t), unit.word(18, t)}, {unit.half(0), unit.half(0)}, {}}; }
};
