// A product for many tokens, which arithmetic bounds. The threads form a square of 16 by 16, and pass weights and
// activations through shared memory.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "product.glsl"

// Whether the results are the matrix's columns, and the sums go down its rows.
layout(constant_id = 12) const bool TRANSPOSED = false;

const uint TILE_ROWS = 16 * ROWS, TILE_TOKENS = 16 * TOKENS;
// Rounded, a stage is two blocks, each as two lines of codes and one of terms. Else it is one block, as eight lines.
const uint LINES = ROUNDED ? 6 : 8, W_PITCH = TILE_ROWS + 1, X_PITCH = TILE_TOKENS + 1;
shared uvec4 staged_w[LINES * W_PITCH], staged_x[LINES * X_PITCH];
shared u64 inputs[TILE_TOKENS];

float totals[ROWS * TOKENS];
uint across, down, first, skipped;

void rounded_stage(uint start, uint blocks) {
  ROLLED for (uint i = THREAD; i < 2 * TILE_ROWS; i += THREADS) {
    Block w = decode(skipped + min(first + i / 2, p.rows - 1), min(start + i % 2, blocks - 1));
    uint at = i % 2 * 3 * W_PITCH + i / 2;
    staged_w[at] = w.low, staged_w[at + W_PITCH] = w.high;
    staged_w[at + 2 * W_PITCH] = floatBitsToUint(vec4(w.scales, w.minimums));
  }
  if (THREAD < 2 * TILE_TOKENS) {
    Rounded x = rounded(inputs[THREAD / 2], min(start + THREAD % 2, blocks - 1));
    uint at = THREAD % 2 * 3 * X_PITCH + THREAD / 2;
    staged_x[at] = x.low, staged_x[at + X_PITCH] = x.high, staged_x[at + 2 * X_PITCH] = floatBitsToUint(x.terms);
  }
  barrier();
  ROLLED for (uint block = 0; block < min(2, blocks - start); block++) {
    Rounded x[TOKENS];
    UNROLL for (uint t = 0; t < TOKENS; t++) {
      uint at = block * 3 * X_PITCH + down + 16 * t;
      x[t] = Rounded(staged_x[at], staged_x[at + X_PITCH], uintBitsToFloat(staged_x[at + 2 * X_PITCH]));
    }
    UNROLL for (uint r = 0; r < ROWS; r++) {
      uint at = block * 3 * W_PITCH + across + 16 * r;
      vec4 terms = uintBitsToFloat(staged_w[at + 2 * W_PITCH]);
      Block w = Block(staged_w[at], staged_w[at + W_PITCH], terms.xy, terms.zw);
      UNROLL for (uint t = 0; t < TOKENS; t++) totals[r * TOKENS + t] += term(w, x[t]);
    }
  }
}

mat2x4 eight_at(uint row, uint col) {
  if (row >= p.rows || col >= p.cols) return mat2x4(0);
  return weights(decode(skipped + row, col / 32), skipped + row, col);
}

void float_stage(uint block, uint depth) {
  if (TRANSPOSED) {
    // A thread has eight columns of a row, and writes one entry for each.
    ROLLED for (uint i = THREAD; i < 4 * TILE_ROWS; i += THREADS) {
      uint line = i / 4 % 8, col = i / 32 * 8, own = i % 4;
      mat2x4 w = eight_at(block * 32 + i % 32, first + col);
      UNROLL for (uint j = 0; j < 8; j++) staged_w[line * W_PITCH + col + j][own] = floatBitsToUint(w[j / 4][j % 4]);
    }
  } else {
    ROLLED for (uint i = THREAD; i < 4 * TILE_ROWS; i += THREADS) {
      mat2x4 w = eight_at(first + i / 4, block * 32 + i % 4 * 8);
      uint at = i % 4 * 2 * W_PITCH + i / 4;
      staged_w[at] = floatBitsToUint(w[0]), staged_w[at + W_PITCH] = floatBitsToUint(w[1]);
    }
  }
  for (uint i = THREAD; i < 8 * TILE_TOKENS; i += THREADS) {
    staged_x[i % 8 * X_PITCH + i / 8] = floatBitsToUint(activations(inputs[i / 8], block * 32 + i % 8 * 4, depth));
  }
  barrier();
  float sums[ROWS * TOKENS];
  UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) sums[i] = 0.0;
  ROLLED for (uint line = 0; line < 8; line++) {
    vec4 x[TOKENS];
    UNROLL for (uint t = 0; t < TOKENS; t++) x[t] = uintBitsToFloat(staged_x[line * X_PITCH + down + 16 * t]);
    UNROLL for (uint r = 0; r < ROWS; r++) {
      vec4 w = uintBitsToFloat(staged_w[line * W_PITCH + across + 16 * r]);
      UNROLL for (uint t = 0; t < TOKENS; t++) sums[r * TOKENS + t] = chain(w, x[t], sums[r * TOKENS + t]);
    }
  }
  UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) totals[i] += sums[i];
}

void main() {
  Tile tile = find_tile(TILE_TOKENS);
  if (tile.count == 0) return;
  open_matrix(tile.matrix + GROUP.z * p.run_bytes);
  across = THREAD % 16, down = THREAD / 16, first = GROUP.x * TILE_ROWS, skipped = p.first_row + GROUP.z * p.run_rows;
  if (THREAD < TILE_TOKENS) inputs[THREAD] = input_of(member(tile, THREAD));
  UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) totals[i] = 0.0;

  uint depth = TRANSPOSED ? p.rows : p.cols, width = TRANSPOSED ? p.cols : p.rows, blocks = ceiling(depth, 32);
  ROLLED for (uint block = 0; block < blocks; block += ROUNDED ? 2 : 1) {
    barrier();
    if (ROUNDED) {
      rounded_stage(block, blocks);
    } else {
      float_stage(block, depth);
    }
  }
  UNROLL for (uint t = 0; t < TOKENS; t++) {
    u64 result = result_of(member(tile, down + 16 * t));
    UNROLL for (uint r = 0; r < ROWS; r++) {
      uint row = first + across + 16 * r;
      if (row < width && down + 16 * t < tile.count) FLOAT(result, GROUP.z * width + row) = totals[r * TOKENS + t];
    }
  }
}
