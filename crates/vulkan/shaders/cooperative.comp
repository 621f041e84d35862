// A product for many rounded tokens, on the device's matrix units. They give each block's integer dots, which are exact,
// so the terms are those of `term`. Each subgroup takes ROWS times M rows, and all TOKENS times N tokens.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#extension GL_KHR_cooperative_matrix : require
#include "product.glsl"

// The device multiplies M rows by N tokens over K columns, which divides 32. Subgroups have exactly LANES threads.
layout(constant_id = 12) const uint M = 16;
layout(constant_id = 13) const uint N = 16;
layout(constant_id = 14) const uint K = 32;
// The blocks that pass through shared memory together.
const uint STAGE = 2;

#define Weights coopmat<int8_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Inputs coopmat<int8_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Dots coopmat<int, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define Terms coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_TOKEN gl_CooperativeMatrixLayoutColumnMajor

const uint TILE_ROWS = THREADS / LANES * ROWS * M, TILE_TOKENS = TOKENS * N;
// The parts of a block that have their own scales, and the multiplications in a block.
const uint PARTS = HALVES ? 2 : 1, STEPS = 32 / K;
// If one multiplication spans both halves, zeros lie between those of the activations, and each takes its turn with them.
const bool SPACED = HALVES && K == 32;
// In runs of eight codes. The padding spreads lines over the banks.
const uint X_BLOCK = SPACED ? 6 : 4, W_PITCH = 4 * STAGE + 2, X_PITCH = X_BLOCK * STAGE + 2;
shared uvec2 w_codes[TILE_ROWS * W_PITCH], x_codes[TILE_TOKENS * X_PITCH];
// For each block, lines of scales and then of any minimums; and a line of scales, then of the sums that minimums need.
const uint W_LINES = MINIMUM ? 2 * PARTS : PARTS, X_LINES = MINIMUM ? 1 + PARTS : 1;
shared float w_terms[STAGE * W_LINES * TILE_ROWS], x_terms[STAGE * X_LINES * TILE_TOKENS], numbers[M * N];
shared u64 inputs[TILE_TOKENS];

Terms totals[ROWS * TOKENS];
uint first, skipped;

void stage(uint start, uint blocks) {
  UNROLL for (uint turn = 0; turn < STAGE * TILE_ROWS; turn += THREADS) {
    uint row = (turn + THREAD) / STAGE, block = (turn + THREAD) % STAGE, at = row * W_PITCH + 4 * block;
    if (STAGE * TILE_ROWS % THREADS != 0 && row >= TILE_ROWS) continue;
    Block w = decode(skipped + min(first + row, p.rows - 1), min(start + block, blocks - 1));
    w_codes[at] = w.low.xy, w_codes[at + 1] = w.low.zw, w_codes[at + 2] = w.high.xy, w_codes[at + 3] = w.high.zw;
    UNROLL for (uint line = 0; line < W_LINES; line++) {
      w_terms[(block * W_LINES + line) * TILE_ROWS + row] = line < PARTS ? w.scales[line % PARTS] : -w.minimums[line % PARTS];
    }
  }
  ROLLED for (uint i = THREAD; i < STAGE * TILE_TOKENS; i += THREADS) {
    uint token = i / STAGE, block = i % STAGE, at = token * X_PITCH + X_BLOCK * block;
    Rounded x = rounded(inputs[token], min(start + block, blocks - 1));
    x_codes[at] = x.low.xy, x_codes[at + 1] = x.low.zw;
    if (SPACED) x_codes[at + 2] = x_codes[at + 3] = uvec2(0);
    x_codes[at + X_BLOCK - 2] = x.high.xy, x_codes[at + X_BLOCK - 1] = x.high.zw;
    UNROLL for (uint line = 0; line < X_LINES; line++) {
      x_terms[(block * X_LINES + line) * TILE_TOKENS + token] = x.terms[line > 0 && !HALVES ? 3 : line];
    }
  }
}

void multiply(uint block) {
  // With a stride of 0, all tokens get their row's number, or all rows their token's.
  Weights w[ROWS * STEPS];
  Terms of_rows[ROWS * W_LINES];
  UNROLL for (uint r = 0; r < ROWS; r++) {
    uint row = (gl_SubgroupID * ROWS + r) * M;
    UNROLL for (uint s = 0; s < STEPS; s++) {
      coopMatLoad(w[r * STEPS + s], w_codes, row * W_PITCH + 4 * block + s * K / 8, W_PITCH, BY_ROW);
    }
    UNROLL for (uint line = 0; line < W_LINES; line++) {
      coopMatLoad(of_rows[r * W_LINES + line], w_terms, (block * W_LINES + line) * TILE_ROWS + row, 0, BY_TOKEN);
    }
  }
  // Tokens past the tile's end are multiplied too, since a branch here halves the speed.
  UNROLL for (uint t = 0; t < TOKENS; t++) {
    const uint TURNS = SPACED ? 2 : STEPS;
    Inputs x[TURNS];
    Terms of_tokens[X_LINES];
    UNROLL for (uint s = 0; s < TURNS; s++) {
      coopMatLoad(x[s], x_codes, t * N * X_PITCH + X_BLOCK * block + s * 4 / TURNS, X_PITCH, BY_TOKEN);
    }
    UNROLL for (uint line = 0; line < X_LINES; line++) {
      coopMatLoad(of_tokens[line], x_terms, (block * X_LINES + line) * TILE_TOKENS + t * N, 0, BY_ROW);
    }
    UNROLL for (uint r = 0; r < ROWS; r++) {
      Terms dots[PARTS];
      UNROLL for (uint part = 0; part < PARTS; part++) {
        Dots sums = Dots(0);
        UNROLL for (uint s = part * TURNS / PARTS; s < (part + 1) * TURNS / PARTS; s++) {
          sums = coopMatMulAdd(w[r * STEPS + s % STEPS], x[s], sums);
        }
        dots[part] = Terms(sums);
      }
      UNROLL for (uint i = 0; i < dots[0].length(); i++) {
        float sum = dots[0][i] * of_rows[r * W_LINES][i];
        if (HALVES) sum = fma(dots[PARTS - 1][i], of_rows[r * W_LINES + PARTS - 1][i], sum);
        UNROLL for (uint line = 1; line < X_LINES; line++) {
          sum = fma(of_rows[r * W_LINES + PARTS + line - 1][i], of_tokens[line][i], sum);
        }
        totals[r * TOKENS + t][i] += sum * of_tokens[0][i];
      }
    }
  }
}

void main() {
  Tile tile = find_tile(TILE_TOKENS);
  if (tile.count == 0) return;
  open_matrix(tile.matrix + GROUP.z * p.run_bytes);
  first = GROUP.x * TILE_ROWS, skipped = p.first_row + GROUP.z * p.run_rows;
  ROLLED for (uint i = THREAD; i < TILE_TOKENS; i += THREADS) inputs[i] = input_of(member(tile, i));
  ROLLED for (uint i = THREAD; i < M * N; i += THREADS) numbers[i] = float(i);
  UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) totals[i] = Terms(0.0);

  uint blocks = p.cols / 32;
  ROLLED for (uint start = 0; start < blocks; start += STAGE) {
    barrier();
    stage(start, blocks);
    barrier();
    ROLLED for (uint block = 0; block < min(STAGE, blocks - start); block++) multiply(block);
  }

  // Only the device knows which entries a thread holds, so it is asked to deal out their numbers.
  Terms own;
  coopMatLoad(own, numbers, 0, N, BY_ROW);
  UNROLL for (uint t = 0; t < TOKENS; t++) {
    UNROLL for (uint i = 0; i < own.length(); i++) {
      uint token = t * N + uint(own[i]) % N;
      u64 result = result_of(member(tile, token));
      UNROLL for (uint r = 0; r < ROWS; r++) {
        uint row = first + (gl_SubgroupID * ROWS + r) * M + uint(own[i]) / N;
        if (row < p.rows && token < tile.count) FLOAT(result, GROUP.z * p.rows + row) = totals[r * TOKENS + t][i];
      }
    }
  }
}
