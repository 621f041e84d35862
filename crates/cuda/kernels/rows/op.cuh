// One light op on one row, or on a slice of its columns.
#pragma once
#include <step.cuh>

constexpr u32 MOST_OPS = 12;

enum Kind : u32 {
  COPY, JOIN, ENTRIES, DOTS, NORM, ROPE, MIX, ROUND_TO_RECORDS, SINKHORN, SOFTMAX, TOP_K, BEST_GROUPS, WEIGH, STORE,
  KEEP, CONV, POOL,
};

// Each function in this folder says what its op keeps in `n` and `f`.
struct RowOp {
  // The first row of each value.
  u64 out, a, b, c;
  u32 kind;
  // Whether all widths and offsets are multiples of 4.
  u32 vector;
  // In floats. A param's is 0.
  u32 width, a_width, b_width;
  u32 n[5];
  float f[2];
};

struct Task {
  const RowOp& op;
  const Place& place;
  u32 row;
  // The columns to write.
  u32 from, to;

  DEVICE float* out() const { return at<float>(op.out) + (u64)row * op.width; }
  DEVICE const float* a() const { return at<float>(op.a) + (u64)row * op.a_width; }
  DEVICE const float* b() const { return at<float>(op.b) + (u64)row * op.b_width; }
};

template <u32 V>
struct alignas(4 * V) Floats {
  float x[V];

  static DEVICE Floats at(const float* address) { return *(const Floats*)address; }

  // Replaces each by `function(value, index)`.
  template <class Function>
  DEVICE Floats map(Function function) const {
    Floats out;
#pragma unroll
    for (u32 i = 0; i < V; i++) out.x[i] = function(x[i], i);
    return out;
  }
};

// Writes `function(col)` at every `V`th column. Two results are made before either is stored, so that their reads
// overlap.
template <u32 V, class Function>
DEVICE void fill(float* out, u32 from, u32 to, Function function) {
  u32 step = blockDim.x * V;
#pragma unroll 1
  for (u32 col = from + threadIdx.x * V; col < to; col += 2 * step) {
    if (col + step < to) {
      Floats<V> first = function(col), second = function(col + step);
      *(Floats<V>*)(out + col) = first;
      *(Floats<V>*)(out + col + step) = second;
    } else {
      *(Floats<V>*)(out + col) = function(col);
    }
  }
}

template <u32 V, class Function>
DEVICE void fill(const Task& task, Function function) {
  fill<V>(task.out(), task.from, task.to, function);
}

// As `fill`, for ops that are long or rare.
template <class Function>
DEVICE void fill_singly(const Task& task, Function function) {
#pragma unroll 1
  for (u32 col = task.from + threadIdx.x; col < task.to; col += blockDim.x) task.out()[col] = function(col);
}
