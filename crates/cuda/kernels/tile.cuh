// The choices of a wave of experts, cut into tiles.
#pragma once
#include <math.cuh>

// Choices of one expert: a run of the sorted list. A choice is `row * used + rank`.
struct Tile {
  u64 slot;
  u32 first, count;
};

enum TileSource : u32 {
  NO_EXPERTS,
  // `tiles` and `choices` are what `group` made.
  SORTED,
  // They are each expert's slot and the router's ids, and every choice is a tile. A slot of 0 has no part in it.
  CHOSEN,
  // The tiles are in `listed`, and have one choice each.
  LISTED,
};

constexpr u32 MOST_TILES_LISTED = 16;

// Where a launch finds its tiles, one for each `blockIdx.y`.
struct Tiles {
  u64 tiles, choices;
  u32 source, unused;
  Tile listed[MOST_TILES_LISTED];

  DEVICE Tile tile() const {
    if (source == LISTED) return listed[blockIdx.y];
    if (source == SORTED) return at<Tile>(tiles)[blockIdx.y];
    u64 slot = at<u64>(tiles)[at<u32>(choices)[blockIdx.y]];
    return Tile{slot, blockIdx.y, slot != 0};
  }

  DEVICE u32 choice(u32 index) const { return source == SORTED ? at<u32>(choices)[index] : index; }
};
