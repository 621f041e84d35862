// Ops that write state, or combine a row with those just before it.
#pragma once
#include <rows/op.cuh>

DEVICE void put_in_log(u64 entry, u32 bytes, u32 col, float x) {
  if (bytes == 4) {
    at<float>(entry)[col] = x;
  } else {
    // The largest f16 is one step below its infinity.
    u32 half = to_half(x);
    at<u16>(entry)[col] = half - ((half & 0x7fff) == 0x7c00 && magnitude(x) < infinity());
  }
}

// n: the log's offset in a page, the logarithm of its stride, and the bytes of a value.
DEVICE void store(const Task& task) {
  const RowOp& op = task.op;
  u32 position = task.place.position;
  if ((position + 1) & ((1 << op.n[1]) - 1)) return;
  u64 entry = entry_address(task.place, op.n[0], op.n[1], op.width * op.n[2], position >> op.n[1]);
#pragma unroll 1
  for (u32 col = task.from + threadIdx.x; col < task.to; col += blockDim.x) {
    put_in_log(entry, op.n[2], col, task.a()[col]);
  }
}

// For the rest, n begins with the offset of the window of `a` in a block, and its depth.
DEVICE History history(const Task& task) {
  return History(task.place, task.row, task.op.a, task.op.n[0], task.op.n[1], task.op.a_width);
}

template <u32 V>
DEVICE void keep(const Task& task) {
  const RowOp& op = task.op;
  if (task.place.end - task.place.position > op.n[1]) return;
  float* out = at<float>(task.place.block) + op.n[0] + (u64)rest(task.place.position, op.n[1]) * op.width;
  fill<V>(out, task.from, task.to, [&](u32 col) { return Floats<V>::at(task.a() + col); });
}

// n: then the taps and the dilation. `c` is the kernel.
DEVICE void conv(const Task& task) {
  History x = history(task);
  u32 taps = task.op.n[2], position = task.place.position;
  fill_singly(task, [&](u32 col) {
    float sum = 0;
#pragma unroll 4
    for (u32 tap = 0; tap < taps; tap++) {
      u32 back = (taps - 1 - tap) * task.op.n[3];
      float term = fused(x[position - least(back, position)][col], at<float>(task.op.c)[col * taps + tap], sum);
      sum = back <= position ? term : sum;
    }
    return sum;
  });
}

// n: then the stride, and if there are gates `b` with a bias `c`, the offset and depth of their window.
DEVICE void pool(const Task& task) {
  const RowOp& op = task.op;
  u32 stride = op.n[2], end = task.place.position + 1, group = end - stride;
  if (rest(end, stride)) return fill_singly(task, [](u32) { return 0.0f; });
  History x = history(task);
  if (!op.b) {
    return fill_singly(task, [&](u32 col) {
      float sum = 0;
#pragma unroll 1
      for (u32 source = group; source < end; source++) sum = fused(x[source][col], 1.0f / (float)stride, sum);
      return sum;
    });
  }
  History gates(task.place, task.row, op.b, op.n[3], op.n[4], op.a_width);
  u32 own_channels = op.a_width - op.width, first = own_channels && group ? group - stride : group;
  fill_singly(task, [&](u32 col) {
    auto channel = [&](u32 source) { return col + (source < group ? 0 : own_channels); };
    auto gate = [&](u32 source) {
      return gates[source][channel(source)] + at<float>(op.c)[rest(source, stride) * op.a_width + channel(source)];
    };
    float max = -infinity(), sum = 0, out = 0;
#pragma unroll 4
    for (u32 source = first; source < end; source++) max = larger(max, gate(source));
#pragma unroll 4
    for (u32 source = first; source < end; source++) {
      float weight = exponential(gate(source) - max);
      sum += weight;
      out = fused(x[source][channel(source)], weight, out);
    }
    return out / sum;
  });
}
