// The indexer's scores. The grid counts rows and spans.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "step.glsl"
#include "span.glsl"
#include "selection.glsl"

void main() {
  uint entries = visible_entries(), start = GROUP.y * SPAN, width = TASK.width;
  if (entries <= TASK.count || start >= entries) return;
  uint seen = min(SPAN, entries - start);
  if (THREAD < seen) keys[THREAD] = log_entry(ROW, TASK.offset, TASK.shift, width * TASK.bytes, start + THREAD);
  barrier();
  u64 weights = row_of(TASK.weights, ROW, TASK.weights_width);
  float score = 0.0;
  ROLLED for (uint first = 0; first < TASK.heads; first += HEADS) {
    uint heads = min(HEADS, TASK.heads - first);
    score_span(row_of(TASK.queries, ROW * TASK.heads + first, width), heads, width, uvec2(0, seen), TASK.bytes);
    if (THREAD >= seen) continue;
    for (uint h = 0; h < heads; h++) score = fma(larger(scores[h * SCORE_PITCH + THREAD], 0.0), FLOAT(weights, first + h), score);
  }
  if (THREAD < seen) FLOAT(LINE, start + THREAD) = score;
}
