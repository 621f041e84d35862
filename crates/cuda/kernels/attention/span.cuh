// Products of queries with a span of keys. A block has eight warps, and each warp has HEADS query heads of one row.
#pragma once
#include <formats/floats.cuh>
#include <step.cuh>

constexpr u32 SPAN = 64;
// The columns that shared memory holds at a time, and its rows, whose extra floats keep keys in different banks.
constexpr u32 SLAB = 128, SLAB_STRIDE = SLAB + 4;

// How the rows of a span are stored.
struct Storage {
  bool half;
  // Whether every row and head begins at a multiple of four values.
  bool vector;
};

template <u32 HEADS>
struct Span {
  float slab[SPAN][SLAB_STRIDE];
  float queries[8 * HEADS][SLAB];
  float weights[8 * HEADS][SPAN];
  // The address of each key and of each value.
  u64 rows[2][SPAN];

  // Widens columns `first..` of `count` rows into the slab, and pads them. The block is in step before and after.
  DEVICE void stage(const u64* addresses, u32 count, Storage storage, u32 first, u32 width) {
    float4 staged[8];
    auto read = [&](auto format, bool vector) {
#pragma unroll
      for (u32 i = 0; i < 8; i++) {
        u32 key = warp() + i * 8;
        const u8* row = at<u8>(addresses[least(key, count - 1)]);
        staged[i] = read_four<decltype(format)>(row, first + lane() * 4, key < count ? width : 0, vector, padding());
      }
    };
    if (storage.vector) {
      storage.half ? read(F16{}, true) : read(F32{}, true);
    } else {
      storage.half ? read(F16{}, false) : read(F32{}, false);
    }
    sync_block();
#pragma unroll
    for (u32 i = 0; i < 8; i++) *(float4*)&slab[warp() + i * 8][lane() * 4] = staged[i];
    sync_block();
  }

  // The dot products of this warp's heads with keys `lane` and `lane + 32`. The block has `heads` from `x`.
  DEVICE void scores(const float* x, u32 heads, u32 count, Storage storage, u32 width, float (&dots)[HEADS][2]) {
#pragma unroll
    for (u32 h = 0; h < HEADS; h++) dots[h][0] = dots[h][1] = 0;
    for (u32 first = 0; first < width; first += SLAB) {
      float4 own[HEADS];
      u32 own_col = first + lane() * 4;
#pragma unroll
      for (u32 h = 0; h < HEADS; h++) {
        const u8* query = (const u8*)(x + least(warp() * HEADS + h, heads - 1) * width);
        // Padding is chosen later, so that nothing waits for these reads yet.
        own[h] = storage.vector ? F32::aligned(query, own_col < width ? own_col : 0)
                                : read_four<F32>(query, own_col, width, false, 0.0f);
      }
      stage(rows[0], count, storage, first, width);
      if (warp() * HEADS >= heads) continue;
#pragma unroll
      for (u32 h = 0; h < HEADS; h++) *(float4*)&queries[warp() * HEADS + h][lane() * 4] = own_col < width ? own[h] : four(0);
      sync_warp();
      u32 len = least(SLAB, width - first);
#pragma unroll 4
      for (u32 col = 0; col < len; col += 4) {
        float4 keys[2] = {*(const float4*)&slab[lane()][col], *(const float4*)&slab[lane() + 32][col]};
#pragma unroll
        for (u32 i = 0; i < 2 * HEADS; i++) {
          float4 q = *(const float4*)&queries[warp() * HEADS + i / 2][col], k = keys[i % 2];
          float& dot = dots[i / 2][i % 2];
          dot = fused(q.w, k.w, fused(q.z, k.z, fused(q.y, k.y, fused(q.x, k.x, dot))));
        }
      }
    }
  }
};
