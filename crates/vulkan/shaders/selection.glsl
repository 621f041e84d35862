// What the indexer's shaders share. The workspace has a line of scores for each row of a pass.
// `p.n`: the pass's first row, and the floats in a line.

// Its twin is in `src/params.rs`.
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Selection {
  uint queries, weights, weights_width, result, heads, width, offset, shift, bytes, count;
};
#define TASK Selection(p.task)

#define ROW (p.n[0] + GROUP.x)
#define LINE (p.workspace + 4 * GROUP.x * p.n[1])

uint visible_entries() { return (place_of(ROW).position + 1) >> TASK.shift; }
