// The primitives of ../kernels/machine.cuh, which describes them, on the CPU.
#pragma once

#include "fiber.h"

#define __device__
#define __constant__
#define __forceinline__ inline
#define DEVICE inline

#define threadIdx (emulator::block.current->index)
#define blockIdx (emulator::block.index)
#define blockDim (emulator::block.size)
#define gridDim (emulator::block.grid)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};

// Two levels, so that a macro can make the name.
#define KERNEL(name, Params, most_threads, least_blocks) EMULATED_KERNEL(name, Params, most_threads)
#define EMULATED_KERNEL(name, Params, most_threads)                                                         \
  static void body_of_##name(const Params& p);                                                              \
  static void entry_of_##name() {                                                                           \
    body_of_##name(*(const Params*)emulator::block.params);                                                 \
    emulator::suspend(emulator::EXIT);                                                                      \
    __builtin_unreachable();                                                                                \
  }                                                                                                         \
  extern "C" EXPORTED const emulator::Kernel kernel_##name{#name, entry_of_##name, sizeof(Params), most_threads}; \
  static void body_of_##name(const Params& p)

INLINE u8* shared_memory() { return emulator::block.shared; }

template <class T>
INLINE T* at(u64 address) {
  return (T*)address;
}

INLINE void await_inputs() { emulator::block.awaited = true; }

INLINE void sync_block(u32 line = __builtin_LINE()) { emulator::suspend(emulator::SYNC_BLOCK, line); }
INLINE void sync_warp() { emulator::suspend(emulator::SYNC_WARP); }

INLINE u32 bits(float x) { return __builtin_bit_cast(u32, x); }
INLINE float from_bits(u32 x) { return __builtin_bit_cast(float, x); }

namespace emulator {
INLINE u32 trade(Reason reason, u32 x, u32 from) {
  block.operands[0][lane()] = x;
  suspend(reason);
  return block.results[from % 32];
}
}  // namespace emulator

INLINE u32 shuffle(u32 x, u32 lane) { return emulator::trade(emulator::SHUFFLE, x, lane); }
INLINE float shuffle(float x, u32 lane) { return from_bits(shuffle(bits(x), lane)); }
INLINE u32 exchange(u32 x, u32 lane_bits) {
  return emulator::trade(emulator::EXCHANGE, x, emulator::lane() ^ lane_bits);
}
INLINE float exchange(float x, u32 lane_bits) { return from_bits(exchange(bits(x), lane_bits)); }

INLINE u32 atomic_add(u32* to, u32 x) { return (*to += x) - x; }
INLINE u32 count_ones(u32 x) { return __builtin_popcount(x); }
INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE float root(float x) { return __builtin_sqrtf(x); }

INLINE int nearest(float x) {
  if (__builtin_fabsf(x) < 2147483648.0f) return (int)__builtin_rintf(x);
  return x > 0 ? 2147483647 : x < 0 ? -2147483647 - 1 : 0;
}

INLINE u32 funnel(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }

inline u32 permute(u32 low, u32 high, u32 nibbles) {
  u64 bytes = (u64)high << 32 | low;
  u32 out = 0;
#pragma GCC unroll 4
  for (u32 i = 0; i < 4; i++, nibbles >>= 4) {
    signed char byte = bytes >> (nibbles & 7) * 8;
    out |= (u32)(u8)(nibbles & 8 ? byte >> 7 : byte) << i * 8;
  }
  return out;
}

// A GPU's conversions give one NaN, whatever the sign and payload.
INLINE float from_half(u32 x) {
  float out;
  asm("vmovd %1, %0\nvcvtph2ps %0, %0" : "=x"(out) : "r"(x));
  return out == out ? out : from_bits(0x7fffffff);
}

INLINE float4 from_e4m3s(u32 x) {
  auto one = [](u32 byte) {
    return (byte & 127) == 127 ? from_bits(0x7fffffff) : from_half((byte & 128) << 8 | (byte & 127) << 7) * 256;
  };
  return {one(x), one(x >> 8), one(x >> 16), one(x >> 24)};
}

INLINE u32 to_half(float x) {
  float out;
  asm("vcvtps2ph $0, %1, %0" : "=x"(out) : "x"(x));
  return x == x ? bits(out) & 0xffff : 0x7fff;
}

INLINE u32 dot_bytes(u32 a, u32 b, u32 sum) {
  for (u32 shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

INLINE void prefetch(const void*) {}

INLINE void start_copy(void* to, const void* from) { emulator::queue_copy(to, from); }
INLINE void start_passing_copy(void* to, const void* from) { emulator::queue_copy(to, from); }
INLINE void finish_copies() { emulator::land_copies(); }

namespace emulator {
INLINE void offer(u32 half, u32 upper, u32 lower, u32 b) {
  u32 self = lane();
  block.operands[3 * half][self] = upper;
  block.operands[3 * half + 1][self] = lower;
  block.operands[3 * half + 2][self] = b;
}

// Rows have 8 columns, so row `g`, column `2t` is word `2 * lane`.
INLINE void collect(u32 (&out)[4], u32 start) {
  const u32* mine = block.results + 2 * lane();
  out[0] = start + mine[0];
  out[1] = start + mine[1];
  out[2] = start + mine[64];
  out[3] = start + mine[65];
}
}  // namespace emulator

INLINE void multiply_16(u32 (&out)[4], u32 upper, u32 lower, u32 b, u32 start, u32 line = __builtin_LINE()) {
  emulator::offer(0, upper, lower, b);
  emulator::suspend(emulator::MULTIPLY_16, line);
  emulator::collect(out, start);
}

INLINE void multiply_32(u32 (&out)[4], const u32 (&upper)[2], const u32 (&lower)[2], const u32 (&b)[2], u32 start,
                        u32 line = __builtin_LINE()) {
  emulator::offer(0, upper[0], lower[0], b[0]);
  emulator::offer(1, upper[1], lower[1], b[1]);
  emulator::suspend(emulator::MULTIPLY_32, line);
  emulator::collect(out, start);
}
