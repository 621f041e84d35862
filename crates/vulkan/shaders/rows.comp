// Any light ops, from their list.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "rows/op.glsl"

const uint MOST_OPS = 12;
shared uvec4 ops[MOST_OPS * 4];

void main() {
  if (THREAD < p.n[0] * 4) ops[THREAD] = Word4(p.task + 16 * THREAD).at;
  ROLLED for (uint index = 0; index < p.n[0]; index++) {
    meet();
    op = op_of(ops[index * 4], ops[index * 4 + 1], ops[index * 4 + 2], ops[index * 4 + 3]);
    run();
  }
}
