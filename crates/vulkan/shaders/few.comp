// A product for few tokens, which memory bounds. Each of `p.teams` teams takes ROWS rows, and each of its `p.lanes`
// threads a block of them, so that neighbours read neighbouring bytes. One thread then adds each row's terms.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "product.glsl"

// A line of terms for each team, row and token, with four words between lines to spread them over the banks.
shared float terms[ROWS * TOKENS * THREADS + 4 * THREADS];

void main() {
  Tile tile = find_tile(TOKENS);
  if (tile.count == 0) return;
  open_matrix(tile.matrix + GROUP.z * p.run_bytes);
  uint team = THREAD / p.lanes, lane = THREAD % p.lanes, pitch = p.lanes + 4, blocks = ceiling(p.cols, 32);
  uint first = GROUP.x * p.teams * ROWS, skipped = p.first_row + GROUP.z * p.run_rows;
  u64 x[TOKENS];
  UNROLL for (uint t = 0; t < TOKENS; t++) x[t] = input_of(member(tile, t));

  float total = 0.0;
  ROLLED for (uint start = 0; start < blocks; start += p.lanes) {
    if (start > 0) barrier();
    if (team < p.teams) {
      uint block = min(start + lane, blocks - 1), rows[ROWS];
      Block w[ROWS];
      float sums[ROWS * TOKENS];
      UNROLL for (uint r = 0; r < ROWS; r++) {
        rows[r] = skipped + min(first + team * ROWS + r, p.rows - 1);
        w[r] = decode(rows[r], block);
      }
      if (ROUNDED) {
        UNROLL for (uint t = 0; t < TOKENS; t++) {
          Rounded own = rounded(x[t], block);
          UNROLL for (uint r = 0; r < ROWS; r++) sums[r * TOKENS + t] = term(w[r], own);
        }
      } else {
        UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) sums[i] = 0.0;
        UNROLL for (uint step = 0; step < 32; step += 8) {
          uint col = block * 32 + step;
          if (!WHOLE && col >= p.cols) continue;
          mat2x4 eight[ROWS];
          UNROLL for (uint r = 0; r < ROWS; r++) eight[r] = weights(w[r], rows[r], col);
          UNROLL for (uint t = 0; t < TOKENS; t++) {
            vec4 a = activations(x[t], col, p.cols), b = activations(x[t], col + 4, p.cols);
            UNROLL for (uint r = 0; r < ROWS; r++) {
              sums[r * TOKENS + t] = chain(eight[r][1], b, chain(eight[r][0], a, sums[r * TOKENS + t]));
            }
          }
        }
      }
      UNROLL for (uint i = 0; i < ROWS * TOKENS; i++) {
        terms[(team * ROWS * TOKENS + i) * pitch + lane] = start + lane < blocks ? sums[i] : 0.0;
      }
    }
    barrier();
    if (THREAD < p.teams * ROWS * TOKENS) {
      for (uint quad = 0; quad < p.lanes / 4; quad++) {
        uint at = (THREAD * (pitch / 4) + quad) * 4;
        total = total + terms[at] + terms[at + 1] + terms[at + 2] + terms[at + 3];
      }
    }
  }
  uint row = first + THREAD / TOKENS, t = THREAD % TOKENS;
  if (THREAD < p.teams * ROWS * TOKENS && row < p.rows && t < tile.count) {
    FLOAT(result_of(member(tile, t)), GROUP.z * p.rows + row) = total;
  }
}
