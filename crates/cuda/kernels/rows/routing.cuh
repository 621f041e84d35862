// The choice of experts.
#pragma once
#include <rows/op.cuh>

DEVICE void softmax(const Task& task) {
  float max = -infinity(), *out = task.out();
  auto own_score = [&](u32 i) { return task.a()[i * 32 + lane()]; };
  in_batches<16>((task.to + 31 - lane()) / 32, own_score, [&](float score, u32) { max = larger(max, score); });
  max = warp_max(max);
  fill_singly(task, [&](u32 col) { return exponential(task.a()[col] - max); });
  sync_block();
  float sum = team_sum(task.to, [&](float sum, u32 i) { return sum + out[i]; });
  sync_block();
  fill_singly(task, [&](u32 col) { return out[col] / sum; });
}

// No two are equal, and the highest is chosen first.
DEVICE u64 standing(float score, u32 id) { return (u64)rank_of(score) << 32 | ~id; }

// A rank that `count` lanes of the warp have each seen or passed, or else 0. None below it is chosen.
DEVICE u32 floor_of(u32 best, u32 count) {
  u32 as_high = 0;
#pragma unroll
  for (u32 other = 0; other < 32; other++) as_high += shuffle(best, other) >= best;
  u32 floor = as_high >= count ? best : 0;
#pragma unroll
  for (u32 bit = 1; bit < 32; bit *= 2) floor = most(floor, exchange(floor, bit));
  return floor;
}

// The few that reach the floor count those that beat them.
DEVICE void top_k(const Task& task) {
  u32 count = task.op.width, width = task.op.a_width, best = 0, *found = (u32*)shared_memory();
  const float* scores = task.a();
  if (!threadIdx.x) *found = 0;
  auto own_score = [&](u32 i) { return scores[i * 32 + lane()]; };
  in_batches<16>((width + 31 - lane()) / 32, own_score, [&](float score, u32) { best = most(best, rank_of(score)); });
  u32 floor = floor_of(best, count);
  sync_block();
  u16* left = (u16*)(found + 1);
#pragma unroll 1
  for (u32 id = threadIdx.x; id < width; id += blockDim.x) {
    if (rank_of(scores[id]) >= floor) left[atomic_add(found, 1)] = id;
  }
  sync_block();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < *found; i += blockDim.x) {
    u32 id = left[i], place = 0;
#pragma unroll 4
    for (u32 j = 0; j < *found; j++) place += standing(scores[left[j]], left[j]) > standing(scores[id], id);
    if (place < count) ((u32*)task.out())[place] = id;
  }
}

// n: the groups, those kept, and the scores that judge one.
DEVICE void best_groups(const Task& task) {
  u32 count = task.op.n[0], size = task.op.width / count;
  float* merits = (float*)shared_memory();
#pragma unroll 1
  for (u32 group = threadIdx.x; group < count; group += blockDim.x) {
    float first = -infinity(), second = first;
#pragma unroll 1
    for (u32 i = 0; i < size; i++) {
      float score = task.a()[group * size + i];
      if (rank_of(score) > rank_of(first)) {
        second = first, first = score;
      } else if (rank_of(score) > rank_of(second)) {
        second = score;
      }
    }
    merits[group] = task.op.n[2] == 2 ? first + second : first;
  }
  sync_block();
  fill_singly(task, [&](u32 col) {
    u32 own = col / size, better = 0;
#pragma unroll 1
    for (u32 other = 0; other < count; other++) better += standing(merits[other], other) > standing(merits[own], own);
    return better < task.op.n[1] ? task.a()[col] : -infinity();
  });
}

// n: whether to normalise. f: the scale. `b` is the ids.
DEVICE void weigh(const Task& task) {
  const u32* ids = (const u32*)task.b();
  fill_singly(task, [&](u32 col) {
    float divisor = 1e-20f;
    in_batches<10>(task.op.width, [&](u32 i) { return task.a()[ids[i]]; }, [&](float score, u32) { divisor += score; });
    return task.a()[ids[col]] / (task.op.n[0] ? divisor : 1.0f) * task.op.f[0];
  });
}
