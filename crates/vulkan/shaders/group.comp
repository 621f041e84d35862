// Sorts the choices of a settled bank into tiles, in one workgroup. Their order varies, and no result depends on it.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(push_constant) uniform Grouping {
  uvec2 origin;
  // Each expert's slot, or 0 for one of another kind.
  u64 slots;
  u64 ids, tiles, choices;
  // The number of ids, of experts, of choices in a tile, and of tiles to write.
  uint count, experts, tile, most_tiles;
} p;

const uint MOST_EXPERTS = 4096;
shared uint counts[MOST_EXPERTS], sorted, tiled;

void main() {
  for (uint i = THREAD; i < p.experts; i += THREADS) counts[i] = 0;
  if (THREAD == 0) sorted = 0, tiled = 0;
  barrier();
  for (uint i = THREAD; i < p.count; i += THREADS) atomicAdd(counts[WORD(p.ids, i)], 1);
  barrier();
  for (uint expert = THREAD; expert < p.experts; expert += THREADS) {
    uint count = counts[expert], first = counts[expert] = atomicAdd(sorted, count);
    uvec2 slot = Word2(p.slots + 8 * expert).at;
    if (slot == uvec2(0)) continue;
    uint next = atomicAdd(tiled, ceiling(count, p.tile));
    for (uint done = 0; done < count; done += p.tile) {
      Word4(p.tiles + 16 * next++).at = uvec4(slot, first + done, min(p.tile, count - done));
    }
  }
  barrier();
  for (uint i = tiled + THREAD; i < p.most_tiles; i += THREADS) Word4(p.tiles + 16 * i).at = uvec4(0);
  for (uint i = THREAD; i < p.count; i += THREADS) {
    uint place = atomicAdd(counts[WORD(p.ids, i)], 1);
    WORD(p.choices, place) = i;
  }
}
