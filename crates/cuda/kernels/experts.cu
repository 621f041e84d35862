// What lies between the matrix products of routed experts, and between the GPU and the host.
#include <rounded.cuh>
#include <tile.cuh>

constexpr u32 MOST_LISTED = 32;

struct Grouping {
  u64 ids, tiles, choices;
  // Each expert's slot, or 0 if the wave is listed here instead.
  u64 table;
  u64 slots[MOST_LISTED];
  u32 listed[MOST_LISTED];
  // The number of ids, of experts in the table or the list, of choices in a tile, and of tiles to write.
  u32 count, experts, tile, most_tiles;
};

// Sorts choices by expert, in one block. Their order varies from run to run, and no result depends on it.
KERNEL(group, Grouping, 1024, 1) {
  u32 *totals = (u32*)shared_memory(), *counts = totals + 2;
  for (u32 i = threadIdx.x; i < p.experts + 2; i += blockDim.x) totals[i] = 0;
  await_inputs();
  sync_block();
  auto each_choice = [&](auto visit) {
    for (u32 choice = threadIdx.x; choice < p.count; choice += blockDim.x) {
      u32 id = at<u32>(p.ids)[choice], entry = 0;
      if (p.table) {
        entry = at<u64>(p.table)[id] ? id : p.experts;
      } else {
        while (entry < p.experts && p.listed[entry] != id) entry++;
      }
      if (entry < p.experts) visit(choice, atomic_add(counts + entry, 1));
    }
    sync_block();
  };
  each_choice([](u32, u32) {});
  Tile* tiles = at<Tile>(p.tiles);
  for (u32 entry = threadIdx.x; entry < p.experts; entry += blockDim.x) {
    u32 count = counts[entry];
    if (!count) continue;
    u32 first = counts[entry] = atomic_add(totals, count), next = atomic_add(totals + 1, ceiling(count, p.tile));
    u64 slot = p.table ? at<u64>(p.table)[entry] : p.slots[entry];
    for (u32 done = 0; done < count; done += p.tile) tiles[next++] = Tile{slot, first + done, least(p.tile, count - done)};
  }
  sync_block();
  for (u32 i = totals[1] + threadIdx.x; i < p.most_tiles; i += blockDim.x) tiles[i] = Tile{};
  each_choice([&](u32 choice, u32 place) { at<u32>(p.choices)[place] = choice; });
}

struct Activation {
  // For each choice, the gate and then up.
  u64 hidden;
  // For each choice, its records. If 0, the results replace the gate.
  u64 rounded;
  Tiles experts;
  u32 inner;
  float limit;
};

// SwiGLU. `blockIdx.x` counts chunks, and each 64 threads take a choice.
KERNEL(activate, Activation, 256, 1) {
  await_inputs();
  Tile tile = p.experts.tile();
  u32 index = threadIdx.x % 64, col = blockIdx.x * CHUNK + index * 4;
  for (u32 i = threadIdx.x / 64; i < tile.count; i += blockDim.x / 64) {
    u64 choice = p.experts.choice(tile.first + i);
    float *gate = at<float>(p.hidden) + choice * 2 * p.inner + col, *up = gate + p.inner;
    if (p.rounded) {
      float4 a = col < p.inner ? *(float4*)gate : four(0), b = col < p.inner ? *(float4*)up : four(0);
      a = {swiglu(a.x, b.x, p.limit), swiglu(a.y, b.y, p.limit), swiglu(a.z, b.z, p.limit), swiglu(a.w, b.w, p.limit)};
      round_four(a, index, at<u8>(p.rounded) + (choice * gridDim.x + blockIdx.x) * RECORD);
    } else {
      for (u32 j = 0; j < 4 && col + j < p.inner; j++) gate[j] = swiglu(gate[j], up[j], p.limit);
    }
  }
}

struct Delivery {
  // In the host's memory: rows, and the choice of each.
  u64 rows, choices;
  u64 out;
  u32 width, unused;
};

// Puts the rows that the processor computed in their places, one for each `blockIdx.y`.
KERNEL(deliver, Delivery, 256, 1) {
  await_inputs();
  u32 col = blockIdx.x * blockDim.x + threadIdx.x;
  if (col >= p.width) return;
  float value = at<float>(p.rows)[(u64)blockIdx.y * p.width + col];
  at<float>(p.out)[(u64)at<u32>(p.choices)[blockIdx.y] * p.width + col] = value;
}

struct Inspection {
  u64 values;
  // In the host's memory, which has cleared it.
  u64 flag;
  u64 count;
};

// Sets the flag if a value is not finite. The host would need longer to read them than the GPU to run a layer.
KERNEL(inspect, Inspection, 256, 1) {
  await_inputs();
  bool finite = true;
#pragma unroll 4
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < p.count; i += gridDim.x * blockDim.x) {
    finite &= magnitude(at<float>(p.values)[i]) < infinity();
  }
  if (!finite) *at<u32>(p.flag) = 1;
}
