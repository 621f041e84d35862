// The arithmetic of a product, whatever its tiling: each 32 columns give one term, and the terms are added in order.
// With f32 activations a term is one chain of FMA from zero, and with rounded ones it is `term`.
#extension GL_EXT_integer_dot_product : require
#include "common.glsl"
#include "tiles.glsl"
#include "formats.glsl"
#include "rounded.glsl"

layout(constant_id = 9) const bool ROUNDED = false;
// The rows and the tokens that one thread multiplies.
layout(constant_id = 10) const uint ROWS = 1;
layout(constant_id = 11) const uint TOKENS = 1;

u64 input_of(uint token) { return p.frame + (p.x + token / USED * p.x_stride + GROUP.z * p.x_run); }
u64 result_of(uint token) { return p.frame + (p.result + token * p.result_stride); }

// Four activations of a row of `width`, and 0 past its end.
vec4 activations(u64 x, uint col, uint width) {
  if (WHOLE) return Float4(x + 4 * col).at;
  vec4 four;
  UNROLL for (uint i = 0; i < 4; i++) {
    float one = FLOAT(x, min(col + i, width - 1));
    four[i] = col + i < width ? one : 0.0;
  }
  return four;
}

float chain(vec4 w, vec4 x, float sum) { return fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sum)))); }

struct Rounded {
  uvec4 low, high;
  // The scale, the sums of the halves, and theirs.
  vec4 terms;
};

Rounded rounded(u64 records, uint block) {
  uvec2 rest = Word2(records + scale_at(block)).at;
  u64 codes = records + codes_at(block);
  vec2 sums = unpackHalf2x16(rest.y);
  return Rounded(Word4(codes).at, Word4(codes + 16).at, vec4(uintBitsToFloat(rest.x), sums, sums.x + sums.y));
}

// An integer is added to the bits of this float, which is quicker than converting it.
const int BIAS_BITS = 0x4b400000;
float unbiased(int sum) { return intBitsToFloat(sum) - 12582912.0; }

int dots(uvec4 w, uvec4 x, int sum) {
  UNROLL for (uint i = 0; i < 4; i++) {
    if (INTEGER_DOT) {
      sum += dotPacked4x8EXT(int(w[i]), int(x[i]));
    } else {
      const ivec4 UP = ivec4(24, 16, 8, 0);
      ivec4 products = (ivec4(w[i]) << UP >> 24) * (ivec4(x[i]) << UP >> 24);
      sum += products.x + products.y + products.z + products.w;
    }
  }
  return sum;
}

float term(Block w, Rounded x) {
  int first = dots(w.low, x.low, BIAS_BITS), second = dots(w.high, x.high, HALVES ? BIAS_BITS : first);
  float sum = HALVES ? fma(unbiased(second), w.scales.y, unbiased(first) * w.scales.x) : unbiased(second) * w.scales.x;
  if (MINIMUM && HALVES) sum = fma(-w.minimums.y, x.terms.z, fma(-w.minimums.x, x.terms.y, sum));
  if (MINIMUM && !HALVES) sum = fma(-w.minimums.x, x.terms.w, sum);
  return sum * x.terms.x;
}
