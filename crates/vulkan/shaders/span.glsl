// The scores of HEADS queries against a span of 64 keys, by a workgroup of 256. Each is one chain of FMA.

layout(constant_id = 3) const uint HEADS = 8;
// Whether all widths and offsets are multiples of four values.
layout(constant_id = 4) const bool VECTOR = true;

const uint SPAN = 64, SLAB = 32, PITCH = SLAB / 4 + 1, SCORE_PITCH = SPAN + 1;

// The address of each key. Those outside `seen` are never read.
shared u64 keys[SPAN];
shared vec4 staged_keys[SPAN * PITCH], staged_queries[HEADS * PITCH];
shared float scores[HEADS * SCORE_PITCH];

// Four values of f16 or f32 from `col`, and 0 from `width` on.
vec4 four(u64 row, uint col, uint width, uint bytes) {
  vec4 x = vec4(0);
  if (VECTOR) {
    if (col >= width) return x;
    if (bytes == 4) return Float4(row + 4 * col).at;
    uvec2 halves = Word2(row + 2 * col).at;
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
  }
  UNROLL for (uint i = 0; i < 4; i++) {
    if (col + i < width) x[i] = bytes == 4 ? FLOAT(row, col + i) : unpackHalf2x16(uint(Pair(row + 2 * (col + i)).at)).x;
  }
  return x;
}

// Fills `scores` for `heads` queries that lie side by side. `keys` must be visible, and `scores` is afterwards.
void score_span(u64 queries, uint heads, uint width, uvec2 seen, uint bytes) {
  const uint OWN = HEADS / 4;
  uint key = THREAD % SPAN, first = THREAD / SPAN * OWN, line = THREAD / 8, quad = THREAD % 8;
  float sums[OWN];
  UNROLL for (uint h = 0; h < OWN; h++) sums[h] = 0.0;
  // Each turn fetches a slab while it multiplies the one before.
  ROLLED for (uint col = 0; col < width + SLAB; col += SLAB) {
    vec4 next[2];
    UNROLL for (uint i = 0; i < 2; i++) {
      uint own = line + 32 * i;
      next[i] = four(keys[own], col + 4 * quad, own >= seen.x && own < seen.y ? width : 0, bytes);
    }
    vec4 query = four(queries + 4 * line * width, col + 4 * quad, line < heads ? width : 0, 4);
    if (col > 0) {
      UNROLL for (uint i = 0; i < SLAB / 4; i++) {
        vec4 k = staged_keys[key * PITCH + i];
        UNROLL for (uint h = 0; h < OWN; h++) {
          vec4 q = staged_queries[(first + h) * PITCH + i];
          sums[h] = fma(q.w, k.w, fma(q.z, k.z, fma(q.y, k.y, fma(q.x, k.x, sums[h]))));
        }
      }
    }
    barrier();
    UNROLL for (uint i = 0; i < 2; i++) staged_keys[(line + 32 * i) * PITCH + quad] = next[i];
    if (line < HEADS) staged_queries[line * PITCH + quad] = query;
    barrier();
  }
  UNROLL for (uint h = 0; h < OWN; h++) scores[(first + h) * SCORE_PITCH + key] = sums[h];
  barrier();
}
