// A product for few tokens, which memory bounds. Each of `p.teams` teams takes ROWS rows, and each of its `p.lanes`
// threads a block of them, so that neighbours read neighbouring bytes. One thread then adds each row's terms.
#version 460
#extension GL_GOOGLE_include_directive : require

// In decode the pipeline knows these of `p`, so that a thread starts its reads after fewer instructions.
layout(constant_id = 12) const uint KNOWN_COLS = ~0u;
layout(constant_id = 13) const uint KNOWN_SOURCE = ~0u;
layout(constant_id = 14) const uint KNOWN_USED = ~0u;
layout(constant_id = 15) const uint KNOWN_LANES = ~0u;
layout(constant_id = 16) const uint KNOWN_TEAMS = ~0u;
#define COLS KNOWN_OR(KNOWN_COLS, p.cols)
#define SOURCE KNOWN_OR(KNOWN_SOURCE, p.source)
#define USED KNOWN_OR(KNOWN_USED, p.used)
#define TEAM KNOWN_OR(KNOWN_LANES, p.lanes)
#define TEAMS KNOWN_OR(KNOWN_TEAMS, p.teams)
#include "product.glsl"

// A line of terms for each team, row and token, with four words between lines to spread them over the banks.
shared float terms[ROWS * TOKENS * THREADS + 4 * THREADS];

void main() {
  Tile tile = find_tile(TOKENS);
  if (tile.count == 0) return;
  open_matrix(tile.matrix + GROUP.z * p.run_bytes);
  uint team = THREAD / TEAM, lane = THREAD % TEAM, pitch = TEAM + 4, blocks = ceiling(COLS, 32);
  uint first = GROUP.x * TEAMS * ROWS, skipped = p.first_row + GROUP.z * p.run_rows;
  u64 x[TOKENS];
  UNROLL for (uint t = 0; t < TOKENS; t++) x[t] = input_of(member(tile, t));

  float total = 0.0;
  ROLLED for (uint start = 0; start < blocks; start += TEAM) {
    if (start > 0) barrier();
    if (team < TEAMS) {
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
          if (!WHOLE && col >= COLS) continue;
          mat2x4 eight[ROWS];
          UNROLL for (uint r = 0; r < ROWS; r++) eight[r] = weights(w[r], rows[r], col);
          UNROLL for (uint t = 0; t < TOKENS; t++) {
            vec4 a = activations(x[t], col, COLS), b = activations(x[t], col + 4, COLS);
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
    if (THREAD < TEAMS * ROWS * TOKENS) {
      uint quad = THREAD * (pitch / 4), end = quad + TEAM / 4;
      ROLLED for (; quad + 8 <= end; quad += 8) {
        UNROLL for (uint i = 0; i < 32; i++) total += terms[4 * quad + i];
      }
      ROLLED for (; quad < end; quad++) {
        UNROLL for (uint i = 0; i < 4; i++) total += terms[4 * quad + i];
      }
    }
  }
  uint row = first + THREAD / TOKENS, t = THREAD % TOKENS;
  if (THREAD < TEAMS * ROWS * TOKENS && row < p.rows && t < tile.count) {
    FLOAT(result_of(member(tile, t)), GROUP.z * p.rows + row) = total;
  }
}
