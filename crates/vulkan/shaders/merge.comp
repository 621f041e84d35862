// Merges, in order, the spans that attend.comp left apart. A workgroup takes one head of a row.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "step.glsl"
#include "attention.glsl"

void main() {
  uint line = GROUP.x, position = place_of(line / TASK.heads).position, width = TASK.value_width;
  uint all = spans_of(visible(0, position)) + spans_of(visible(1, position)), spans = min(p.n[1], all - min(all, p.n[0]));
  u64 running = running_at(line), result = row_of(TASK.result, line, width);
  vec2 before = p.n[0] == 0 ? first_softmax(line % TASK.heads) : vec2(FLOAT(running, 0), FLOAT(running, 1)), softmax = before;
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease);
  ROLLED for (uint col = THREAD; col < width; col += THREADS) {
    float total = p.n[0] == 0 ? 0.0 : FLOAT(result, col);
    softmax = before;
    for (uint span = 0; span < spans; span++) {
      u64 at = span_at(line, span);
      vec2 factors = merge(softmax, vec2(FLOAT(at, 0), FLOAT(at, 1)));
      total = fma(FLOAT(at, 2 + col), factors.y, total * factors.x);
    }
    FLOAT(result, col) = p.n[2] != 0 ? total * (1.0 / softmax.y) : total;
  }
  if (THREAD == 0) FLOAT(running, 0) = softmax.x, FLOAT(running, 1) = softmax.y;
}
