// Ops whose result depends on one row alone.

// n: offset, len, stride. For KEEP, then the offset of the window in a block, and its depth.
void copy() {
  if (op.kind == KEEP) {
    Place place = place_of(row);
    if (place.end - place.position > op.n4) return;
    result = place.block + 4 * (op.n3 + place.position % op.n4 * op.width);
  }
  FILL(from, to, FLOAT(a, op.n0 + quotient(col, op.n1) * (op.n2 - op.n1) + col))
}

// n: the width of a part of `a`, and of `b`.
float joined(uint col) {
  uint part = col / (op.n0 + op.n1), i = col - part * (op.n0 + op.n1);
  return Float(i < op.n0 ? a + 4 * (part * op.n0 + i) : b + 4 * (part * op.n1 + i - op.n0)).at;
}

// `Function` of `forebay_tasks`.
const uint SCALE = 0, SIGMOID = 1, SILU = 2, SOFTPLUS = 3, EXP = 4, SIGNED_SQRT = 5, SQRT_SOFTPLUS = 6, ADD_SCALED = 7,
           MUL = 8, SWIGLU = 9;

float apply(float x, float y) {
  switch (op.n0) {
    case SCALE: return x * op.f0;
    case SIGMOID: return fma(sigmoid(x), op.f0, op.f1);
    case SILU: return silu(x);
    case SOFTPLUS: return softplus(x);
    case EXP: return exponential(x);
    case SIGNED_SQRT: return x == 0.0 ? 0.0 : sqrt(larger(abs(x), op.f0)) * (x < 0.0 ? -1.0 : 1.0);
    case SQRT_SOFTPLUS: return sqrt(softplus(x));
    case ADD_SCALED: return fma(y, op.f0, x);
    case MUL: return x * y;
  }
  return swiglu(x, y, op.f0);
}

// n: the function, and the width of `b`, which is `a` if there is no other. f: the function's constants.
void entries() {
  ROLLED for (uint own = from + THREAD; own < to; own += AHEAD * THREADS) {
    vec2 operands[AHEAD];
    UNROLL for (uint j = 0; j < AHEAD; j++) {
      uint col = min(own + j * THREADS, to - 1);
      operands[j] = vec2(FLOAT(a, col), FLOAT(b, op.n1 == op.width ? col : rest(col, op.n1)));
    }
    UNROLL for (uint j = 0; j < AHEAD; j++) {
      if (own + j * THREADS < to) FLOAT(result, own + j * THREADS) = apply(operands[j].x, operands[j].y);
    }
  }
}

// A group's sum is made of pieces, whose size depends on its width alone.
uint piece_of(uint group) { return 256 * ceiling(group, 256 * SPARE); }
uint groups_at_once(uint group) { return SPARE / ceiling(group, piece_of(group)); }

const uint VALUES = 0, SQUARES = 1, PRODUCTS = 2;

// Leaves in `sums` the sum of each of `count` groups from `x`: of its values, of their squared distances from its
// entry in `centres`, or of their products with `y`. A team takes a piece, and the pieces are added in order.
void sum_groups(uint what, u64 x, u64 y, uint group, uint count) {
  uint piece = piece_of(group), pieces = ceiling(group, piece);
  ROLLED for (uint first = 0; first < count * pieces; first += THREADS / 8) {
    uint own = first + THREAD / 8, index = own / pieces, start = (own - index * pieces) * piece;
    float sum = 0.0;
    if (index < count) {
      uint end = index * group + min(group, start + piece);
      float centre = what == SQUARES ? centres[index] : 0.0;
      uint i = index * group + start + THREAD % 8;
      // A whole piece of a norm has all its reads in flight.
      if (THREADS > 64 && what == SQUARES && i + 248 < end) {
        u64 own = x + 4 * i;
        UNROLL for (uint j = 0; j < 256; j += 8) {
          float u = FLOAT(own, j) - centre;
          sum = fma(u, u, sum);
        }
        i += 256;
      }
      ROLLED for (; i < end; i += 16 * AHEAD) {
        UNROLL for (uint j = 0; j < 16 * AHEAD; j += 8) {
          uint at = min(i + j, end - 1);
          float u = FLOAT(x, at) - centre, next = what == VALUES ? sum + u : fma(u, what == SQUARES ? u : FLOAT(y, at), sum);
          sum = i + j < end ? next : sum;
        }
      }
    }
    sum = team_sum(sum);
    if (index < count && THREAD % 8 == 0) terms[own] = sum;
  }
  barrier();
  ROLLED for (uint index = THREAD; index < count; index += THREADS) {
    float sum = 0.0;
    uint i = index * pieces, end = i + pieces;
    ROLLED for (; i + 16 <= end; i += 16) {
      UNROLL for (uint j = 0; j < 16; j++) sum += terms[i + j];
    }
    ROLLED for (; i < end; i++) sum += terms[i];
    sums[index] = sum;
  }
  barrier();
}

// n: the group.
void dots() {
  ROLLED for (uint first = from; first < to; first += groups_at_once(op.n0)) {
    uint count = min(groups_at_once(op.n0), to - first);
    sum_groups(PRODUCTS, a + 4 * first * op.n0, b + 4 * first * op.n0, op.n0, count);
    ROLLED for (uint i = THREAD; i < count; i += THREADS) FLOAT(result, first + i) = sums[i];
  }
}

const uint RMS = 0, L2 = 1, LAYER = 2;

float normed(uint col, uint index) {
  return (FLOAT(a, col) - centres[index]) * sums[index] * (op.n2 == 0 ? 1.0 : FLOAT(b, rest(col, op.n2)));
}

vec4 four_normed(uint col, uint index) {
  return (FOUR(a, col) - centres[index]) * sums[index] * (op.n2 == 0 ? vec4(1) : FOUR(b, rest(col, op.n2)));
}

// n: the kind, the group, and the width of the weight `b`, or 0. f: eps, and the group again.
void norm() {
  uint group = op.n1;
  ROLLED for (uint first = from; first < to; first += groups_at_once(group) * group) {
    uint count = min(groups_at_once(group), (to - first) / group);
    if (first != from) barrier();
    if (op.n0 == LAYER) sum_groups(VALUES, a + 4 * first, a, group, count);
    ROLLED for (uint i = THREAD; i < count; i += THREADS) centres[i] = op.n0 == LAYER ? sums[i] / op.f1 : 0.0;
    barrier();
    sum_groups(SQUARES, a + 4 * first, a, group, count);
    ROLLED for (uint i = THREAD; i < count; i += THREADS) {
      sums[i] = inversesqrt((op.n0 == L2 ? sums[i] : sums[i] / op.f1) + op.f0);
    }
    barrier();
    if (in_fours(group | op.n2) && b % 16 == 0) {
      FILL_FOURS(first, first + count * group, four_normed(col, quotient(col - first, group)))
    } else {
      FILL(first, first + count * group, normed(col, quotient(col - first, group)))
    }
  }
}

// n: the head, the span's start, and whether halves are paired. f: the sign of the sines.
float turned(uint col) {
  uint pairs = op.b_width / 2, i = rest(col, op.n0) - op.n1;
  float x = FLOAT(a, col);
  if (i >= op.b_width) return x;
  bool first = op.n2 != 0 ? i < pairs : i % 2 == 0;
  uint apart = op.n2 != 0 ? pairs : 1, pair = op.n2 == 0 ? i / 2 : first ? i : i - pairs;
  float other = FLOAT(a, first ? col + apart : col - apart) * (FLOAT(b, pairs + pair) * op.f0);
  return x * FLOAT(b, pair) + (first ? -other : other);
}

void mixed_in_fours(u64 base) {
  ROLLED for (uint col = from + 4 * THREAD; col < to; col += 4 * THREADS) {
    uint part = quotient(col, op.n1), own = col - part * op.n1;
    vec4 made = op.c == 0 ? vec4(0) : FOUR(base, col);
    ROLLED for (uint first = 0; first < op.n0; first += 2 * AHEAD) {
      UNROLL for (uint j = 0; j < 2 * AHEAD; j++) {
        uint i = min(first + j, op.n0 - 1);
        vec4 next = fma(FOUR(a, i * op.n1 + own), vec4(FLOAT(b, i * op.n2 + part)), made);
        made = first + j < op.n0 ? next : made;
      }
    }
    FOUR(result, col) = made;
  }
}

// n: the parts of `a`, their width, and the parts of the result. `b` is the weights, and `c` any base.
void mixed() {
  u64 base = row_of(op.c, row, op.width);
  if (in_fours(op.n1) && base % 16 == 0) {
    mixed_in_fours(base);
    return;
  }
  ROLLED for (uint own = from + THREAD; own < to; own += AHEAD * THREADS) {
    float made[AHEAD];
    uint parts[AHEAD], cols[AHEAD];
    UNROLL for (uint j = 0; j < AHEAD; j++) {
      uint col = min(own + j * THREADS, to - 1);
      parts[j] = quotient(col, op.n1), cols[j] = col - parts[j] * op.n1;
      made[j] = op.c == 0 ? 0.0 : FLOAT(base, col);
    }
    for (uint i = 0; i < op.n0; i++) {
      UNROLL for (uint j = 0; j < AHEAD; j++) made[j] = fma(FLOAT(a, i * op.n1 + cols[j]), FLOAT(b, i * op.n2 + parts[j]), made[j]);
    }
    UNROLL for (uint j = 0; j < AHEAD; j++) {
      if (own + j * THREADS < to) FLOAT(result, own + j * THREADS) = made[j];
    }
  }
}

// `width` is the input's. n: the width of a group, each of which begins a record, and the floats in a row of records.
void round_row() {
  u64 records = row_of(op.result, row, op.n1);
  ROLLED for (uint first = from; first < to; first += 4 * THREADS) {
    uint col = min(first + 4 * THREAD, to - 4), group = quotient(col, op.n0);
    u64 own = records + group * ceiling(op.n0, 256) * RECORD;
    round_block(Float4(a + 4 * col).at, own, (col - group * op.n0) / 32, first + 4 * THREAD < to);
  }
}

float total(vec4 x) { return (x.x + x.y) + (x.z + x.w); }

// One thread has the whole matrix in its registers.
void sinkhorn_of_four() {
  vec4 rows[4];
  UNROLL for (uint r = 0; r < 4; r++) {
    vec4 x = Float4(a + 16 * r).at;
    x -= larger(larger(x.x, x.y), larger(x.z, x.w));
    x = vec4(exponential(x.x), exponential(x.y), exponential(x.z), exponential(x.w));
    rows[r] = x * (1.0 / total(x)) + op.f0;
  }
  ROLLED for (uint pass = 0; pass < op.n1; pass++) {
    UNROLL for (uint r = 0; r < 4; r++) rows[r] *= pass > 0 ? 1.0 / (total(rows[r]) + op.f0) : 1.0;
    vec4 factors = 1.0 / ((rows[0] + rows[1]) + (rows[2] + rows[3]) + op.f0);
    UNROLL for (uint r = 0; r < 4; r++) rows[r] *= factors;
  }
  UNROLL for (uint r = 0; r < 4; r++) Float4(result + 16 * r).at = rows[r];
}

// n: the side, and the rounds. f: eps.
void sinkhorn() {
  uint side = op.n0;
  if (side == 4) {
    if (THREAD == 0) sinkhorn_of_four();
    return;
  }
  EACH_COLUMN {
    float most = -INFINITY;
    ROLLED for (uint i = 0; i < side; i++) most = larger(most, FLOAT(a, col / side * side + i));
    FLOAT(result, col) = exponential(FLOAT(a, col) - most);
  }
  // Passes go along rows and down columns in turn, and the first ends the softmax.
  ROLLED for (uint pass = 0; pass < 2 * op.n1; pass++) {
    meet();
    uint along = pass % 2 == 0 ? 1 : side, across = pass % 2 == 0 ? side : 1;
    ROLLED for (uint line = THREAD; line < side; line += THREADS) {
      float sum = pass == 0 ? 0.0 : op.f0;
      ROLLED for (uint i = 0; i < side; i++) sum += FLOAT(result, line * across + i * along);
      ROLLED for (uint i = 0; i < side; i++) {
        uint at = line * across + i * along;
        FLOAT(result, at) = FLOAT(result, at) / sum + (pass == 0 ? op.f0 : 0.0);
      }
    }
  }
}
