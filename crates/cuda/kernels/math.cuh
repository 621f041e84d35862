// Sums and elementary functions, with the bits of `forebay_device::reference::math`.
#pragma once
#include <machine.cuh>

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 most(u32 a, u32 b) { return a > b ? a : b; }
DEVICE u32 ceiling(u32 a, u32 b) { return (a + b - 1) / b; }
// Division is slow, and most divisors here are powers of two.
DEVICE u32 rest(u32 a, u32 b) { return b & (b - 1) ? a % b : a & (b - 1); }
DEVICE u32 quotient(u32 a, u32 b) { return b & (b - 1) ? a / b : a >> count_ones(b - 1); }

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }

DEVICE float infinity() { return from_bits(0x7f800000); }
DEVICE float magnitude(float x) { return from_bits(bits(x) & 0x7fffffff); }
DEVICE float larger(float a, float b) { return b > a ? b : a; }
DEVICE float4 four(float x) { return float4{x, x, x, x}; }

// Weights past a row's end are this and activations are +0, as their product changes no sum, not even a -0.
DEVICE float padding() { return from_bits(0x80000000); }

// Adding a small integer to these bits adds it to this float.
constexpr u32 ROUND_BITS = 0x4b400000;
constexpr float ROUND = 12582912.0f;

DEVICE float exponential(float x) {
  constexpr double LN_2 = 0.693147180559945309417;
  float shifted = fused(x, 1.44269504088896340736f, ROUND);
  float n = shifted - ROUND;
  float r = fused(n, -(float)(LN_2 - (float)LN_2), fused(n, -(float)LN_2, x));
  float series = fused(fused(fused(1.0f / 5040, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24);
  series = fused(fused(fused(fused(series, r, 1.0f / 6), r, 0.5f), r, 1.0f), r, 1.0f);
  float value = series * from_bits((bits(shifted) + 127) << 23);
  return x < -87.0f ? 0.0f : x > 88.0f ? infinity() : value;
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }
DEVICE float silu(float x) { return x / (1.0f + exponential(-x)); }

DEVICE float softplus(float x) {
  float u = exponential(-magnitude(x)), s = u / (2.0f + u), series = 2.0f / 15;
#pragma unroll
  for (int odd = 13; odd > 0; odd -= 2) series = fused(series, s * s, 2.0f / odd);
  return fused(series, s, larger(0.0f, x));
}

DEVICE float swiglu(float gate, float up, float limit) {
  return silu(gate > limit ? limit : gate) * larger(up > limit ? limit : up, -limit);
}

// Calls `use(read(i), i)` for each `i` below `count`. A read takes hundreds of cycles, and neither a loop nor a branch
// lets two overlap, so N are started at a time.
template <u32 N, class Read, class Use>
DEVICE void in_batches(u32 count, Read read, Use use) {
#pragma unroll 1
  for (u32 first = 0; first < count; first += N) {
    decltype(read(0)) items[N];
#pragma unroll
    for (u32 i = 0; i < N; i++) items[i] = read(least(first + i, count - 1));
#pragma unroll
    for (u32 i = 0; i < N; i++) {
      if (first + i < count) use(items[i], first + i);
    }
  }
}

// The largest of a warp's numbers, none of which is NaN.
DEVICE float warp_max(float x) {
#pragma unroll
  for (u32 bit = 1; bit < 32; bit *= 2) x = larger(x, exchange(x, bit));
  return x;
}

// A float sum by a team of eight neighbouring lanes, one for each partial sum. `step(sum, i)` adds term `i`.
template <class Step>
DEVICE float team_sum(u32 terms, Step step) {
  float sum = 0;
  u32 i = lane() % 8;
#pragma unroll 1
  for (; i + 248 < terms; i += 256) {
#pragma unroll
    for (u32 j = 0; j < 256; j += 8) sum = step(sum, i + j);
  }
#pragma unroll 4
  for (; i < terms; i += 8) sum = step(sum, i);
#pragma unroll
  for (u32 bit = 1; bit < 8; bit *= 2) sum += exchange(sum, bit);
  return sum;
}

// Rises with a score as top-k ranks it: the two zeros are equal, and NaN is the highest.
DEVICE u32 rank_of(float score) {
  u32 x = bits(score), size = x & 0x7fffffff;
  return size > 0x7f800000 ? ~0u : x >> 31 ? 0x80000000 - size : 0x80000000 + size;
}
