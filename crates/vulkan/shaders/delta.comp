// Gated DeltaNet. A team keeps one column of a head's cell in its registers while the positions go by. The grid counts
// sequences, heads and columns.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "step.glsl"

layout(constant_id = 3) const uint KEY_WIDTH = 8;
const uint OWN = (KEY_WIDTH + 7) / 8;

// Its twin is in `src/params.rs`.
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Delta {
  uint queries, keys, values, decay, beta, result, cell, heads, key_heads, value_width, cyclic;
};
#define TASK Delta(p.task)

float entry(u64 row, uint i) { return KEY_WIDTH % 8 == 0 || i < KEY_WIDTH ? FLOAT(row, i) : 0.0; }

void main() {
  uint first = place_of(GROUP.x).first_row, head = GROUP.y, heads = TASK.heads, key_heads = TASK.key_heads, lane = THREAD % 8;
  uint width = TASK.value_width, own = GROUP.z * (THREADS / 8) + THREAD / 8, col = min(own, width - 1);
  uint key_head = TASK.cyclic != 0 ? head % key_heads : head / (heads / key_heads);
  Place place = place_of(first);
  u64 cell = place.block + 4 * (TASK.cell + head * KEY_WIDTH * width + col);
  u64 keys = resolve(TASK.keys), queries = resolve(TASK.queries), values = resolve(TASK.values);
  u64 decays = resolve(TASK.decay), betas = resolve(TASK.beta), result = resolve(TASK.result);
  float state[OWN];
  UNROLL for (uint i = 0; i < OWN; i++) {
    state[i] = own < width && lane + 8 * i < KEY_WIDTH ? FLOAT(cell, (lane + 8 * i) * width) : 0.0;
  }
  ROLLED for (uint row = first, end = first + place.end - place.start; row < end; row++) {
    uint line = row * heads + head, key_at = 4 * (row * key_heads + key_head) * KEY_WIDTH;
    float decay = FLOAT(decays, line), beta = FLOAT(betas, line), value = FLOAT(values, line * width + col);
    float key[OWN], query[OWN], known = 0.0, answer = 0.0;
    UNROLL for (uint i = 0; i < OWN; i++) key[i] = entry(keys + key_at, lane + 8 * i), query[i] = entry(queries + key_at, lane + 8 * i);
    UNROLL for (uint i = 0; i < OWN; i++) state[i] *= decay, known = fma(state[i], key[i], known);
    float correction = (value - team_sum(known)) * beta;
    UNROLL for (uint i = 0; i < OWN; i++) state[i] = fma(correction, key[i], state[i]), answer = fma(state[i], query[i], answer);
    answer = team_sum(answer);
    if (lane == 0 && own < width) FLOAT(result, line * width + col) = answer;
  }
  UNROLL for (uint i = 0; i < OWN; i++) {
    if (own < width && lane + 8 * i < KEY_WIDTH) FLOAT(cell, (lane + 8 * i) * width) = state[i];
  }
}
