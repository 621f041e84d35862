// What attention's shaders share. Spans are cut and merged as in the scalar reference.
// `p.n`: if spans are apart, the first of this pass, how many it has, and whether it is the last.

// Twins are in `src/params.rs`.
struct Source {
  // A window's value, or else 0. A selection's ids, or else 0.
  uint value, ids, id_count, id_block;
  // For keys and for values: the width of a row, and the offset of the window or the log.
  uvec2 widths, offsets;
  // A window's depth, or the logarithm of a log's stride.
  uint reach, bytes;
};

layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Attention {
  Source sources[2];
  uint source_count, queries, result, sinks, heads, kv_heads, key_width, value_width;
  float scale;
};
#define TASK Attention(p.task)

// Under a selection, the keys that its ids stand for. The entries after the last whole block follow them.
uint selected(Source source, uint entries) { return min(source.id_count, entries / source.id_block) * source.id_block; }

// The first key that a position sees, and the end.
uvec2 visible(uint index, uint position) {
  if (index >= TASK.source_count) return uvec2(0);
  Source source = TASK.sources[index];
  if (source.value != 0) return uvec2(position + 1 - min(position + 1, source.reach), position + 1);
  uint entries = (position + 1) >> source.reach;
  return uvec2(0, source.ids == 0 ? entries : selected(source, entries) + entries % source.id_block);
}

uint spans_of(uvec2 keys) { return ceiling(keys.y, 64) - keys.x / 64; }

// A softmax is its largest score, and the sum of `exp(score - largest)`.
vec2 first_softmax(uint head) { return TASK.sinks == 0 ? vec2(-INFINITY, 0) : vec2(FLOAT(resolve(TASK.sinks), head), 1); }

// Adds a span to a softmax, and returns the factors of the values so far and of the span's.
vec2 merge(inout vec2 softmax, vec2 span) {
  float most = larger(softmax.x, span.x), old = exponential(softmax.x - most), new = exponential(span.x - most);
  softmax = vec2(most, fma(span.y, new, softmax.y * old));
  return vec2(old, new);
}

// In the workspace, each row and head has its running softmax, and then for each span a softmax and the values.
u64 running_at(uint line) { return p.workspace + 4 * line * (4 + p.n[1] * (TASK.value_width + 2)); }
u64 span_at(uint line, uint span) { return running_at(line) + 4 * (4 + span * (TASK.value_width + 2)); }
