// Activations rounded to bytes. A record holds a chunk of 256: the codes, in the order in which the lanes of a
// matrix product take them, and then eight scales. Blocks past a row's end are zeros.
#pragma once
#include <math.cuh>

constexpr u32 CHUNK = 256;
constexpr u32 RECORD = CHUNK + 8 * sizeof(float);

// Rounds activations `4 * index..` of a chunk. Neighbouring lanes have neighbouring indices, and all take part.
// Those without a record write nothing.
DEVICE void round_four(float4 x, u32 index, u8* record) {
  u32 size = most(most(bits(magnitude(x.x)), bits(magnitude(x.y))), most(bits(magnitude(x.z)), bits(magnitude(x.w))));
#pragma unroll
  for (u32 bit = 1; bit < 8; bit *= 2) size = most(size, exchange(size, bit));
  float largest = from_bits(size), inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
  u32 low = permute(nearest(x.x * inverse), nearest(x.y * inverse), 0x40);
  u32 high = permute(nearest(x.z * inverse), nearest(x.w * inverse), 0x40);
  if (!record) return;
  u32 block = index / 8, half = index / 4 % 2, t = index % 4;
  *(u32*)(record + block / 4 * 128 + t * 32 + block % 4 * 8 + half * 4) = permute(low, high, 0x5410);
  if (index % 8 == 0) ((float*)(record + CHUNK))[block] = largest / 127.0f;
}
