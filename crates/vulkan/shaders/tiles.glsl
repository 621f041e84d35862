// What a matrix product is told, and the tokens that each of its workgroups takes. Its twin is in `src/params.rs`.

// Where tiles come from: tokens in order; a list, of sorted choices; or the router's ids, one choice in each.
const uint DENSE = 0, LISTED = 1, DIRECT = 2;

layout(push_constant) uniform Product {
  uvec2 origin;
  // The matrix if DENSE, and if DIRECT a table with each expert's slot, or 0 for one of another kind.
  u64 base;
  u64 codebooks, frame;
  // Bytes from the matrix or the slot. Only `data` can be there at 0.
  uint data, scales, factor;
  // Bytes from the frame. If DIRECT, `choices` is the ids.
  uint x, result, tiles, choices;
  uint source;
  // Of one run.
  uint rows, cols;
  // Run `g` begins at row `first_row + g * run_rows`, `g * run_bytes` further on, and takes its input `g * x_run` bytes
  // into a token's.
  uint first_row, run_rows, run_bytes, x_run;
  // Bytes for each token.
  uint x_stride, result_stride;
  // Choices for each row of the input.
  uint tokens, used;
  uint scale_bytes;
  // See few.comp.
  uint lanes, teams;
  // Of SwiGLU.
  float limit;
} p;

// Unless few.comp knows better.
#ifndef COLS
#define COLS p.cols
#define SOURCE p.source
#define USED p.used
#endif

struct Tile {
  u64 matrix;
  uint first, count;
};

Tile find_tile(uint size) {
  uint index = GROUP.y;
  if (SOURCE == DENSE) return Tile(p.base, index * size, min(size, p.tokens - index * size));
  if (SOURCE == LISTED) {
    uvec4 tile = Word4(p.frame + (p.tiles + 16 * index)).at;
    return Tile(packUint2x32(tile.xy), tile.z, tile.w);
  }
  u64 slot = Address(p.base + 8 * WORD(p.frame + p.choices, index)).at;
  return Tile(slot, index, slot != 0ul ? 1 : 0);
}

// A token, or a choice: `row * used + rank`. Past the tile's end, it is the last one.
uint member(Tile tile, uint index) {
  index = tile.first + min(index, tile.count - 1);
  return SOURCE == LISTED ? WORD(p.frame + p.choices, index) : index;
}
