// Light ops, several in one dispatch. A workgroup takes a row, or a slice of one, through them all. The grid counts
// rows and slices. `p.n`: the number of ops, and the columns in a slice.
#include "../common.glsl"
#include "../step.glsl"
#include "../rounded.glsl"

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

const uint SPARE = 1024;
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
#define FILL_WITH(type, size, AT, first, end, value) \
  ROLLED for (uint own = (first) + size * THREAD; own < (end); own += size * AHEAD * THREADS) { \
    type made[AHEAD]; \
    UNROLL for (uint j = 0; j < AHEAD; j++) { \
      uint col = min(own + size * j * THREADS, (end) - size); \
      made[j] = value; \
    } \
    UNROLL for (uint j = 0; j < AHEAD; j++) { \
      if (own + size * j * THREADS < (end)) AT(result, own + size * j * THREADS) = made[j]; \
    } \
  }
#define FOUR(base, index) Float4((base) + 4 * (index)).at
#define FILL(first, end, value) FILL_WITH(float, 1, FLOAT, first, end, value)
#define FILL_FOURS(first, end, value) FILL_WITH(vec4, 4, FOUR, first, end, value)
#define EACH_COLUMN ROLLED for (uint col = from + THREAD; col < to; col += THREADS)

// Division is slow, and most divisors here are powers of two.
uint quotient(uint x, uint y) { return (y & (y - 1)) == 0 ? x >> findMSB(y) : x / y; }
uint rest(uint x, uint y) { return x - quotient(x, y) * y; }

// Whether columns of `a` and of the result can go four at a time, in groups of this width. Slices are multiples of four.
bool in_fours(uint group) { return (group | uint(a | result) / 4) % 4 == 0; }

#include "plain.glsl"
#include "routing.glsl"
#include "state.glsl"

Op op_of(uvec4 i, uvec4 j, uvec4 k, uvec4 l) {
  return Op(i.x, i.y, i.z, i.w, j.x, j.y, j.z, j.w, k.x, k.y, k.z, k.w, l.x, l.y, uintBitsToFloat(l.z), uintBitsToFloat(l.w));
}

// The workgroup's part of `op`.
void run() {
  row = GROUP.x, from = GROUP.y * p.n[1], to = min(op.width, from + p.n[1]);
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
