// Raises a flag if any of some floats is not finite.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(push_constant) uniform Inspection {
  uvec2 origin;
  u64 values, flag;
  // A workgroup takes `each` of them.
  uint count, each;
} p;

void main() {
  uint first = GROUP.x * p.each, largest = 0;
  for (uint i = THREAD; i < min(p.each, p.count - first); i += THREADS) largest = max(largest, WORD(p.values, first + i) << 1);
  if (largest >= 0xff000000u) Word(p.flag).at = 1;
}
