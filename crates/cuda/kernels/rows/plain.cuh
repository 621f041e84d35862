// Ops whose result depends on one row alone.
#pragma once
#include <rounded.cuh>
#include <rows/op.cuh>

// n: offset, len, stride. If `b` is set, it lists the rows to read.
template <u32 V>
DEVICE void copy(const Task& task) {
  const RowOp& op = task.op;
  const float* x = op.b ? at<float>(op.a) + (u64)at<u32>(op.b)[task.row] * op.a_width : task.a();
  fill<V>(task, [&](u32 col) { return Floats<V>::at(x + op.n[0] + quotient(col, op.n[1]) * op.n[2] + rest(col, op.n[1])); });
}

// n: the width of a part of `a`, and of `b`.
template <u32 V>
DEVICE void join(const Task& task) {
  u32 first = task.op.n[0], second = task.op.n[1];
  fill<V>(task, [&](u32 col) {
    u32 part = col / (first + second), i = col % (first + second);
    return Floats<V>::at(i < first ? task.a() + part * first + i : task.b() + part * second + (i - first));
  });
}

enum Function : u32 { SCALE, SIGMOID, SILU, SOFTPLUS, EXP, SIGNED_SQRT, SQRT_SOFTPLUS, ADD_SCALED, MUL, SWIGLU };

DEVICE float apply(const RowOp& op, float x, float y) {
  switch (op.n[0]) {
    case SCALE: return x * op.f[0];
    case SIGMOID: return fused(sigmoid(x), op.f[0], op.f[1]);
    case SILU: return silu(x);
    case SOFTPLUS: return softplus(x);
    case EXP: return exponential(x);
    case SIGNED_SQRT: return x == 0 ? 0 : from_bits(bits(root(larger(magnitude(x), op.f[0]))) | (bits(x) & 1u << 31));
    case SQRT_SOFTPLUS: return root(softplus(x));
    case ADD_SCALED: return fused(y, op.f[0], x);
    case MUL: return x * y;
    default: return swiglu(x, y, op.f[0]);
  }
}

// n: the function, and the width of `b` if there is one. f: the function's constants.
template <u32 V>
DEVICE void entries(const Task& task) {
  const RowOp& op = task.op;
#pragma unroll 1
  for (u32 col = task.from + threadIdx.x * V; col < task.to; col += blockDim.x * V) {
    Floats<V> x = Floats<V>::at(task.a() + col), y = {};
    if (op.n[1] == 1) {
      y = y.map([&](float, u32) { return *task.b(); });
    } else if (op.b) {
      y = Floats<V>::at(task.b() + (op.n[1] == op.width ? col : rest(col, op.n[1])));
    }
    *(Floats<V>*)(task.out() + col) = x.map([&](float x, u32 i) { return apply(op, x, y.x[i]); });
  }
}

// n: the group.
DEVICE void dots(const Task& task) {
  u32 group = task.op.n[0];
#pragma unroll 1
  for (u32 first = task.from + warp() * 4; first < task.to; first += blockDim.x / 8) {
    u32 own = least(first + lane() / 8, task.to - 1);
    const float *a = task.a() + own * group, *b = task.b() + own * group;
    float sum = team_sum(group, [&](float sum, u32 i) { return fused(a[i], b[i], sum); });
    if (lane() % 8 == 0 && own == first + lane() / 8) task.out()[own] = sum;
  }
}

enum NormKind : u32 { RMS, L2, LAYER };

// Shared memory holds two sums for each of this many groups, and then a term for each of their pieces of 256.
constexpr u32 MOST_GROUPS = 256;

// For `count` groups from `x`, leaves in `sums` each one's sum of `step(sum, entry, group)`. A team takes a piece.
template <class Step>
DEVICE void sum_groups(const float* x, u32 group, u32 count, float* sums, Step step) {
  float* terms = (float*)shared_memory() + 2 * MOST_GROUPS;
  u32 pieces = ceiling(group, 256), teams = blockDim.x / 8;
#pragma unroll 1
  for (u32 first = warp() * 4; first < count * pieces; first += teams) {
    u32 own = least(first + lane() / 8, count * pieces - 1), index = quotient(own, pieces);
    u32 start = (own - index * pieces) * 256;
    const float* piece = x + index * group + start;
    float sum = team_sum(least(256, group - start), [&](float sum, u32 i) { return step(sum, piece[i], index); });
    if (lane() % 8 == 0 && own == first + lane() / 8) (pieces == 1 ? sums : terms)[own] = sum;
  }
  sync_block();
  if (pieces == 1) return;
#pragma unroll 1
  for (u32 first = warp() * 4; first < count; first += teams) {
    u32 own = least(first + lane() / 8, count - 1);
    float sum = team_sum(pieces, [&](float sum, u32 i) { return sum + terms[own * pieces + i]; });
    if (lane() % 8 == 0 && own == first + lane() / 8) sums[own] = sum;
  }
  sync_block();
}

// n: the kind, the group, the width of the weight `b` if there is one, and the groups taken at a time. f: eps.
template <u32 V>
DEVICE void norm(const Task& task) {
  const RowOp& op = task.op;
  u32 kind = op.n[0], group = op.n[1];
  float *sums = (float*)shared_memory(), *squares = sums + MOST_GROUPS;
#pragma unroll 1
  for (u32 from = task.from; from < task.to; from += op.n[3] * group) {
    if (from != task.from) sync_block();
    u32 count = least(op.n[3], quotient(task.to - from, group));
    auto mean = [&](u32 index) { return kind == LAYER ? sums[index] / (float)group : 0.0f; };
    if (kind == LAYER) {
      sum_groups(task.a() + from, group, count, sums, [](float sum, float x, u32) { return sum + x; });
      auto square = [&](float sum, float x, u32 index) { return fused(x - mean(index), x - mean(index), sum); };
      sum_groups(task.a() + from, group, count, squares, square);
    } else {
      sum_groups(task.a() + from, group, count, squares, [](float sum, float x, u32) { return fused(x, x, sum); });
    }
#pragma unroll 1
    for (u32 index = threadIdx.x; index < count; index += blockDim.x) {
      squares[index] = 1.0f / root((kind == L2 ? squares[index] : squares[index] / (float)group) + op.f[0]);
    }
    sync_block();
    fill<V>(task.out(), from, from + count * group, [&](u32 col) {
      u32 index = quotient(col - from, group);
      Floats<V> x = Floats<V>::at(task.a() + col), weights = x.map([](float, u32) { return 1.0f; });
      if (op.b) weights = Floats<V>::at(task.b() + rest(col, op.n[2]));
      float centre = mean(index), factor = squares[index];
      return x.map([&](float x, u32 i) { return (x - centre) * factor * weights.x[i]; });
    });
  }
}

// An entry in the span of a rotation, turned with its partner.
DEVICE float turned(const RowOp& op, const float* entry, u32 place, const float* angles) {
  u32 half = op.b_width / 2, apart = op.n[2] ? half : 1;
  bool first = op.n[2] ? place < half : place % 2 == 0;
  u32 pair = !op.n[2] ? place / 2 : first ? place : place - half;
  float other = *(first ? entry + apart : entry - apart) * (angles[half + pair] * op.f[0]);
  return first ? *entry * angles[pair] - other : *entry * angles[pair] + other;
}

// n: the head, the span's start, and whether halves are paired. f: the sign of the sines.
template <u32 V>
DEVICE void rope(const Task& task) {
  const RowOp& op = task.op;
  fill<V>(task, [&](u32 col) {
    u32 place = rest(col, op.n[0]) - op.n[1];
    Floats<V> x = Floats<V>::at(task.a() + col);
    if (place >= op.b_width) return x;
    return x.map([&](float, u32 i) { return turned(op, task.a() + col + i, place + i, task.b()); });
  });
}

// n: the parts of `a`, their width, and the parts of the result. `b` is the weights, and `c` any base.
template <u32 V>
DEVICE void mix(const Task& task) {
  const RowOp& op = task.op;
  fill<V>(task, [&](u32 col) {
    Floats<V> sum = {};
    if (op.c) sum = Floats<V>::at(at<float>(op.c) + (u64)task.row * op.width + col);
    const float *x = task.a() + rest(col, op.n[1]), *weights = task.b() + quotient(col, op.n[1]);
#pragma unroll 4
    for (u32 part = 0; part < op.n[0]; part++) {
      Floats<V> terms = Floats<V>::at(x + part * op.n[1]);
      float weight = weights[part * op.n[2]];
      sum = sum.map([&](float sum, u32 i) { return fused(terms.x[i], weight, sum); });
    }
    return sum;
  });
}

// `width` is the input's. n: the width of a group, each of which begins a record, and the records in a row.
DEVICE void round_to_records(const Task& task) {
  const RowOp& op = task.op;
  u32 group = op.n[0], chunks = ceiling(group, CHUNK);
  u32 end = task.to == op.width ? op.n[1] : task.to / CHUNK;
#pragma unroll 2
  for (u32 record = task.from / CHUNK + threadIdx.x / 64; record < end; record += blockDim.x / 64) {
    u32 col = rest(record, chunks) * CHUNK + threadIdx.x % 64 * 4;
    float4 x = col < group ? *(const float4*)(task.a() + quotient(record, chunks) * group + col) : four(0);
    round_four(x, threadIdx.x % 64, at<u8>(op.out) + ((u64)task.row * op.n[1] + record) * RECORD);
  }
}

// A float sum by one thread.
DEVICE float own_sum(const float* x, u32 len) {
  float p[8] = {};
#pragma unroll 1
  for (u32 first = 0; first < len; first += 8) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) p[i] += first + i < len ? x[first + i] : 0.0f;
  }
  return ((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7]));
}

// Four by four, with an entry in each lane.
DEVICE void sinkhorn_of_four(const Task& task) {
  float x = task.a()[lane() % 16], eps = task.op.f[0], max = larger(-infinity(), x);
  auto row_sum = [](float x) {
    x += exchange(x, 1);
    return x + exchange(x, 2);
  };
  max = larger(max, exchange(max, 1));
  x = exponential(x - larger(max, exchange(max, 2)));
  x = x / row_sum(x) + eps;
#pragma unroll 1
  for (u32 round = 0; round < task.op.n[1]; round++) {
    if (round) x /= row_sum(x) + eps;
    u32 column = lane() % 4;
    x /= shuffle(x, column) + shuffle(x, column + 4) + shuffle(x, column + 8) + shuffle(x, column + 12) + eps;
  }
  if (lane() < 16) task.out()[lane()] = x;
}

// n: the side, and the rounds. f: eps. One warp passes the matrix between two buffers.
DEVICE void sinkhorn(const Task& task) {
  if (warp()) return;
  if (task.op.n[0] == 4) return sinkhorn_of_four(task);
  u32 side = task.op.n[0], len = side * side, rows_apart = 32 / side, columns_apart = 32 % side;
  u32 own_row = lane() / side, own_column = lane() % side;
  float eps = task.op.f[0], *x = (float*)shared_memory(), *next = x + len;
  auto pass = [&](auto function) {
#pragma unroll 1
    for (u32 i = lane(), row = own_row, column = own_column; i < len; i += 32) {
      next[i] = function(i, row * side, column);
      row += rows_apart, column += columns_apart;
      if (column >= side) row++, column -= side;
    }
    sync_warp();
    float* last = x;
    x = next, next = last;
  };
  pass([&](u32 i, u32 row, u32) {
    float max = -infinity();
#pragma unroll 1
    for (u32 j = 0; j < side; j++) max = larger(max, task.a()[row + j]);
    return exponential(task.a()[i] - max);
  });
  pass([&](u32 i, u32 row, u32) { return x[i] / own_sum(x + row, side) + eps; });
#pragma unroll 1
  for (u32 round = 0; round < task.op.n[1]; round++) {
    if (round) pass([&](u32 i, u32 row, u32) { return x[i] / (own_sum(x + row, side) + eps); });
    pass([&](u32 i, u32, u32 column) {
      float sum = 0;
#pragma unroll 4
      for (u32 j = 0; j < side; j++) sum += x[j * side + column];
      return x[i] / (sum + eps);
    });
  }
#pragma unroll 1
  for (u32 i = lane(); i < len; i += 32) task.out()[i] = x[i];
}
