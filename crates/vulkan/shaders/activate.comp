// SwiGLU between an expert's matrices. `p.x` holds each choice's gate and then its up, each `p.cols` wide. The grid
// counts columns, tiles and their members.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "tiles.glsl"
#include "rounded.glsl"

// Whether the results go to records at `p.result`. Else they replace the gate.
layout(constant_id = 3) const bool ROUNDED = false;

void main() {
  Tile tile = find_tile(1);
  if (GROUP.z >= tile.count) return;
  uint choice = member(tile, GROUP.z), col = (GROUP.x * THREADS + THREAD) * 4;
  u64 gate = p.frame + (p.x + choice * p.x_stride), up = gate + 4 * p.cols;
  vec4 y = vec4(0);
  UNROLL for (uint i = 0; i < 4; i++) {
    if (col + i < p.cols) y[i] = swiglu(FLOAT(gate, col + i), FLOAT(up, col + i), p.limit);
  }
  if (ROUNDED) {
    round_block(y, p.frame + (p.result + choice * p.result_stride), col / 32, col < p.cols);
  } else {
    UNROLL for (uint i = 0; i < 4; i++) {
      if (col + i < p.cols) FLOAT(gate, col + i) = y[i];
    }
  }
}
