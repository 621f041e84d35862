// Light ops that the pipeline knows. In decode they are bound by fetching instructions, and most of those fall away.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "rows/op.glsl"

// The number of ops, and for each its kind, its widths and `n`. Floats stay in memory, since a compiler may round them
// otherwise than the device.
layout(constant_id = 4) const uint OPS = 1;
#define DECLARE_WORD(i, j) layout(constant_id = 5 + 10 * i + j) const uint WORD_##i##_##j = UNKNOWN;
#define DECLARE_PAIR(i, j, k) DECLARE_WORD(i, j) DECLARE_WORD(i, k)
#define DECLARE(i) DECLARE_PAIR(i, 0, 1) DECLARE_PAIR(i, 2, 3) DECLARE_PAIR(i, 4, 5) DECLARE_PAIR(i, 6, 7) DECLARE_PAIR(i, 8, 9)
// Ops are written out, since NVIDIA's compiler does not unroll a loop around so much code.
#define EACH_OP(F) F(0) F(1) F(2) F(3)
EACH_OP(DECLARE)

// Four words of an op, from memory unless they are known.
uvec4 words(uint index, uint part, uvec4 known) {
  uvec4 stored = Word4(p.task + (64 * index + 16 * part)).at;
  return uvec4(KNOWN_OR(known.x, stored.x), KNOWN_OR(known.y, stored.y), KNOWN_OR(known.z, stored.z), KNOWN_OR(known.w, stored.w));
}

#define PAIR(i, j, k) WORD_##i##_##j, WORD_##i##_##k
#define READ(i) \
  Op op_##i; \
  if (i < OPS) op_##i = op_of(words(i, 0, uvec4(PAIR(i, 0, 1), PAIR(i, 2, 3))), words(i, 1, uvec4(UNKNOWN)), \
                              words(i, 2, uvec4(PAIR(i, 4, 5), PAIR(i, 6, 7))), words(i, 3, uvec4(PAIR(i, 8, 9), uvec2(UNKNOWN))));
#define RUN(i) \
  if (i < OPS) { \
    if (i > 0) meet(); \
    op = op_##i; \
    run(); \
  }

void main() {
  EACH_OP(READ)
  EACH_OP(RUN)
}
