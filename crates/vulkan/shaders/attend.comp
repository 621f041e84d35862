// Attention of HEADS query heads that share a key head. The grid counts rows and tiles of heads; spans, if they are
// apart; and columns of the values.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "step.glsl"
#include "span.glsl"
#include "attention.glsl"

// The workgroup has this many times 128 columns of the values.
layout(constant_id = 5) const uint SLABS = 1;
// Whether it takes one span and leaves it for merge.comp.
layout(constant_id = 6) const bool APART = false;

// A thread has four columns of each slab, for this many heads.
const uint OWN = HEADS / 8;

shared u64 values[SPAN];
shared vec2 softmaxes[HEADS];

void find_key(Source source, uint row, uint key, uint kv_head) {
  uvec2 skipped = source.widths / TASK.kv_heads * kv_head * source.bytes;
  if (source.value != 0) {
    keys[THREAD] = values[THREAD] = recent(row, source.value, source.widths.x, source.offsets.x, source.reach, key) + skipped.x;
    return;
  }
  if (source.ids != 0) {
    uint entries = (place_of(row).position + 1) >> source.reach, block = source.id_block;
    uint id = key < selected(source, entries) ? WORD(row_of(source.ids, row, source.id_count), key / block) : entries / block;
    key = id * block + key % block;
  }
  keys[THREAD] = log_entry(row, source.offsets.x, source.reach, source.widths.x * source.bytes, key) + skipped.x;
  values[THREAD] = log_entry(row, source.offsets.y, source.reach, source.widths.y * source.bytes, key) + skipped.y;
}

// Turns each head's scores into weights, with a team for each.
void weigh_span(uvec2 seen) {
  uint head = THREAD / 8, at = min(head, HEADS - 1) * SCORE_PITCH + THREAD % 8;
  float own[8], most = -INFINITY, sum = 0.0;
  UNROLL for (uint i = 0; i < 8; i++) {
    uint key = THREAD % 8 + 8 * i;
    own[i] = head < HEADS && key >= seen.x && key < seen.y ? scores[at + 8 * i] * TASK.scale : -INFINITY;
    most = larger(most, own[i]);
  }
  most = team_max(most);
  UNROLL for (uint i = 0; i < 8; i++) {
    float weight = exponential(own[i] - most);
    if (head < HEADS) scores[at + 8 * i] = weight;
    sum += weight;
  }
  sum = team_sum(sum);
  if (head < HEADS && THREAD % 8 == 0) softmaxes[head] = vec2(most, sum);
  barrier();
}

void write_four(u64 row, uint col, vec4 x) {
  UNROLL for (uint i = 0; i < 4; i++) {
    if (col + i < TASK.value_width) FLOAT(row, col + i) = x[i];
  }
}

void main() {
  uint sharing = TASK.heads / TASK.kv_heads, tiles = ceiling(sharing, HEADS), width = TASK.value_width;
  uint row = GROUP.x / (tiles * TASK.kv_heads), kv_head = GROUP.x / tiles % TASK.kv_heads, skipped = GROUP.x % tiles * HEADS;
  uint first_head = kv_head * sharing + skipped, heads = min(HEADS, sharing - skipped), line = row * TASK.heads + first_head;
  uint own = THREAD / 32 * OWN, first_col = GROUP.z * SLABS * 128 + THREAD % 32 * 4, position = place_of(row).position;
  uvec2 first_keys = visible(0, position), second_keys = visible(1, position);
  uint first_spans = spans_of(first_keys), spans = first_spans + spans_of(second_keys);

  vec2 softmax[OWN];
  vec4 totals[SLABS * OWN];
  UNROLL for (uint h = 0; h < OWN; h++) softmax[h] = first_softmax(first_head + min(own + h, heads - 1));
  UNROLL for (uint i = 0; i < SLABS * OWN; i++) totals[i] = vec4(0);

  uint begin = APART ? p.n[0] + GROUP.y : 0;
  ROLLED for (uint span = begin; span < (APART ? min(begin + 1, spans) : spans); span++) {
    bool second = span >= first_spans;
    Source source = TASK.sources[second ? 1 : 0];
    uvec2 range = second ? second_keys : first_keys;
    uint start = (range.x / SPAN + span - (second ? first_spans : 0)) * SPAN;
    uvec2 seen = clamp(range, start, start + SPAN) - start;
    if (!APART) barrier();
    if (THREAD >= seen.x && THREAD < seen.y) find_key(source, row, start + THREAD, kv_head);
    barrier();
    score_span(row_of(TASK.queries, line, TASK.key_width), heads, TASK.key_width, seen, source.bytes);
    weigh_span(seen);
    if (own >= heads) continue;

    vec2 factors[OWN];
    UNROLL for (uint h = 0; h < OWN; h++) factors[h] = merge(softmax[h], softmaxes[own + h]);
    UNROLL for (uint slab = 0; slab < SLABS; slab++) {
      uint col = first_col + 128 * slab;
      if (col >= width) continue;
      vec4 parts[OWN];
      UNROLL for (uint h = 0; h < OWN; h++) parts[h] = vec4(0);
      // Keys past the end repeat the last with a weight of zero, which keeps four reads in flight.
      ROLLED for (uint key = seen.x; key < seen.y; key += 4) {
        UNROLL for (uint i = 0; i < 4; i++) {
          uint last = min(key + i, seen.y - 1);
          vec4 value = four(values[last], col, width, source.bytes);
          UNROLL for (uint h = 0; h < OWN; h++) {
            parts[h] = fma(value, vec4(key + i < seen.y ? scores[(own + h) * SCORE_PITCH + last] : 0.0), parts[h]);
          }
        }
      }
      UNROLL for (uint h = 0; h < OWN; h++) {
        totals[slab * OWN + h] = fma(parts[h], factors[h].yyyy, totals[slab * OWN + h] * factors[h].x);
        if (APART && own + h < heads) {
          u64 at = span_at(line + own + h, GROUP.y);
          write_four(at + 8, col, parts[h]);
          if (col == 0) FLOAT(at, 0) = softmaxes[own + h].x, FLOAT(at, 1) = softmaxes[own + h].y;
        }
      }
    }
  }
  if (APART) return;
  UNROLL for (uint h = 0; h < OWN; h++) {
    if (own + h >= heads) continue;
    UNROLL for (uint slab = 0; slab < SLABS; slab++) {
      write_four(row_of(TASK.result, line + own + h, width), first_col + 128 * slab, totals[slab * OWN + h] * (1.0 / softmax[h].y));
    }
  }
}
