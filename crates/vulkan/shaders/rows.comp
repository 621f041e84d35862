// Light ops, several in one dispatch. A workgroup takes a row, or a slice of one, through them all. The grid counts
// rows and slices. `p.n`: the number of ops, and the columns in a slice.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "step.glsl"
#include "rounded.glsl"

// The columns that a thread computes before it stores any, so that their reads overlap.
layout(constant_id = 3) const uint AHEAD = 1;

// `Kind` in `src/params.rs`.
const uint COPY = 0, PICK = 1, JOIN = 2, ENTRIES = 3, DOTS = 4, NORM = 5, ROPE = 6, MIX = 7, ROUND = 8, SINKHORN = 9,
           SOFTMAX = 10, TOP_K = 11, BEST_GROUPS = 12, WEIGH = 13, STORE = 14, KEEP = 15, CONV = 16, POOL = 17;

// `RowOp` there. Each op says what it keeps in `n` and `f`.
struct Op {
  // Widths are in floats, and a param's is 0.
  uint kind, width, a_width, b_width;
  uint result, a, b, c;
  uint n0, n1, n2, n3, n4, n5;
  float f0, f1;
} op;

const uint MOST_OPS = 12, SPARE = 1024;
shared uvec4 ops[MOST_OPS * 4];
shared float terms[SPARE], centres[SPARE], sums[SPARE];

// The row, its columns to write, and its addresses.
uint row, from, to;
u64 result, a, b;

// Waits for the workgroup's threads, and shows them each other's results.
void meet() {
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared,
                 gl_SemanticsAcquireRelease | gl_SemanticsMakeAvailable | gl_SemanticsMakeVisible);
}

// Writes `value`, an expression of `col`, to columns `first..end` of the result.
#define FILL(first, end, value) \
  ROLLED for (uint own = (first) + THREAD; own < (end); own += AHEAD * THREADS) { \
    float made[AHEAD]; \
    UNROLL for (uint j = 0; j < AHEAD; j++) { \
      uint col = min(own + j * THREADS, (end) - 1); \
      made[j] = value; \
    } \
    UNROLL for (uint j = 0; j < AHEAD; j++) { \
      if (own + j * THREADS < (end)) FLOAT(result, own + j * THREADS) = made[j]; \
    } \
  }
#define EACH_COLUMN ROLLED for (uint col = from + THREAD; col < to; col += THREADS)

// Division is slow, and most divisors here are powers of two.
uint quotient(uint x, uint y) { return (y & (y - 1)) == 0 ? x >> findMSB(y) : x / y; }
uint rest(uint x, uint y) { return x - quotient(x, y) * y; }

#include "rows/plain.glsl"
#include "rows/routing.glsl"
#include "rows/state.glsl"

void main() {
  if (THREAD < p.n[0] * 4) ops[THREAD] = Word4(p.task + 16 * THREAD).at;
  row = GROUP.x;
  ROLLED for (uint index = 0; index < p.n[0]; index++) {
    meet();
    uvec4 i = ops[index * 4], j = ops[index * 4 + 1], k = ops[index * 4 + 2], l = ops[index * 4 + 3];
    op = Op(i.x, i.y, i.z, i.w, j.x, j.y, j.z, j.w, k.x, k.y, k.z, k.w, l.x, l.y, uintBitsToFloat(l.z), uintBitsToFloat(l.w));
    from = GROUP.y * p.n[1], to = min(op.width, from + p.n[1]);
    result = row_of(op.result, row, op.width), b = row_of(op.b, row, op.b_width);
    a = row_of(op.a, op.kind == PICK ? place_of(row).picked : row, op.a_width);
    switch (op.kind) {
      case COPY: case PICK: case KEEP: copy(); break;
      case JOIN: FILL(from, to, joined(col)) break;
      case ENTRIES: entries(); break;
      case DOTS: dots(); break;
      case NORM: norm(); break;
      case ROPE: FILL(from, to, turned(col)) break;
      case MIX: mixed(); break;
      case ROUND: round_row(); break;
      case SINKHORN: sinkhorn(); break;
      case SOFTMAX: softmax(); break;
      case TOP_K: top_k(); break;
      case BEST_GROUPS: best_groups(); break;
      case WEIGH: weigh(); break;
      case STORE: store(); break;
      case CONV: conv(); break;
      case POOL: pool(); break;
    }
  }
}
