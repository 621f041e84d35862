// All that the kernels ask of the GPU. The emulator has a file of its own in place of this one.
//
// One PTX text serves every architecture. A line of it that begins `//>=N` or `//<N` is code only from, or
// only below, sm_N: the loader decides. Arithmetic is compiled without contraction or flushing, so `fma` marks
// every fused operation.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__

// A kernel has one argument, `p`, and one-dimensional blocks of whole warps.
#define KERNEL(name, Params, most_threads, least_blocks) \
  extern "C" __global__ void __launch_bounds__(most_threads, least_blocks) name(const __grid_constant__ Params p)

// The launch's shared memory, aligned to 16 bytes. There is no other.
DEVICE u8* shared_memory() {
  extern __shared__ uint4 memory[];
  return (u8*)memory;
}

// An address in global memory.
template <class T>
DEVICE T* at(u64 address) {
  __builtin_assume(__isGlobal((void*)address));
  return (T*)address;
}

// Waits for the results of the earlier kernels, and lets the next ones start. Every thread calls this before it writes
// global memory or reads what another kernel of the step writes, and so does at least one thread of every launch.
// In the other order, kernels would start many steps ahead, and take the room and the bandwidth of the urgent ones.
DEVICE void await_inputs() {
  asm volatile("\n//>=90 griddepcontrol.wait;\n//>=90 griddepcontrol.launch_dependents;\n" ::: "memory");
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }

// These take all 32 lanes.
DEVICE float shuffle(float x, u32 lane) { return __shfl_sync(~0u, x, lane); }
DEVICE u32 shuffle(u32 x, u32 lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float exchange(float x, u32 lane_bits) { return __shfl_xor_sync(~0u, x, lane_bits); }
DEVICE u32 exchange(u32 x, u32 lane_bits) { return __shfl_xor_sync(~0u, x, lane_bits); }

DEVICE u32 atomic_add(u32* to, u32 x) { return atomicAdd(to, x); }
DEVICE u32 count_ones(u32 x) { return __popc(x); }
DEVICE u32 bits(float x) { return __float_as_uint(x); }
DEVICE float from_bits(u32 x) { return __uint_as_float(x); }
DEVICE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float root(float x) { return __fsqrt_rn(x); }

// `sum` plus the products of four pairs of signed bytes.
DEVICE u32 dot_bytes(u32 a, u32 b, u32 sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// The nearest integer, ties to even. NaN gives 0.
DEVICE int nearest(float x) { return __float2int_rn(x); }

// The low 32 bits of `high:low >> (shift % 32)`.
DEVICE u32 funnel(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }

// Byte `i` is the byte of `high:low` that the low three bits of nibble `i` name. The nibble's fourth bit
// spreads that byte's sign over it instead.
DEVICE u32 permute(u32 low, u32 high, u32 nibbles) {
  u32 out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(nibbles));
  return out;
}

// From the f16 in the low 16 bits.
DEVICE float from_half(u32 x) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"((u16)x));
  return out;
}

// From four E4M3s.
DEVICE float4 from_e4m3s(u32 x) {
  u32 low, high;
  // Without the instruction, the bits move into f16s that are 256 times too small, and NaNs are given their exponent.
  asm("\n//>=90 { .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
#define WIDENED(out, bytes)                                                                           \
  "\n//<90 { .reg .b32 a, b, c; prmt.b32 a, %2, 0, " bytes "; shr.b32 b, a, 1; and.b32 b, b, 0x3f803f80;" \
  " add.u32 c, b, 0x00800080; and.b32 c, c, 0x40004000; and.b32 a, a, 0x80008000; or.b32 a, a, b;"        \
  " or.b32 a, a, c; mov.b32 b, 0x5c005c00; mul.rn.f16x2 " out ", a, b; }"
      WIDENED("%0", "0x1404") WIDENED("%1", "0x3424") "\n"
      : "=r"(low), "=r"(high)
      : "r"(x));
  return {from_half(low), from_half(low >> 16), from_half(high), from_half(high >> 16)};
}

// To the nearest f16, ties to even.
DEVICE u32 to_half(float x) {
  u16 out;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out) : "f"(x));
  return out;
}

// A hint that brings a global address into the second cache.
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts to copy 16 aligned bytes from global to shared memory. They are there after this thread's
// `finish_copies`, and other threads see them after a barrier too.
DEVICE void start_copy(void* to, const void* from) {
  asm volatile(
      "\n//>=80 cp.async.cg.shared.global [%0], [%1], 16;"
      "\n//<80 { .reg .b32 a, b, c, d; ld.global.v4.b32 {a, b, c, d}, [%1]; st.shared.v4.b32 [%0], {a, b, c, d}; }\n" ::"r"(
          (u32)__cvta_generic_to_shared(to)),
      "l"(from)
      : "memory");
}

// The same, for bytes that are read once. They are the first to leave the second cache, which so keeps the code and
// the small tensors that every layer waits for.
DEVICE void start_passing_copy(void* to, const void* from) {
  u64 policy = 0;
  asm("\n//>=80 createpolicy.fractional.L2::evict_first.b64 %0;\n" : "+l"(policy));
  asm volatile(
      "\n//>=80 cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
      "\n//<80 { .reg .b32 a, b, c, d; ld.global.cs.v4.b32 {a, b, c, d}, [%1]; st.shared.v4.b32 [%0], {a, b, c, d}; }\n" ::"r"(
          (u32)__cvta_generic_to_shared(to)),
      "l"(from), "l"(policy)
      : "memory");
}

DEVICE void finish_copies() { asm volatile("\n//>=80 cp.async.wait_all;\n" ::: "memory"); }

// `out = start + A B` over signed bytes, for the whole warp. A is 16 by 16 and B is 16 by 8. With `g = lane / 4`
// and `t = lane % 4`: `upper` and `lower` are bytes `4t..` of A's rows `g` and `g + 8`, `b` is bytes `4t..` of B's
// column `g`, and `out` is columns `2t` and `2t + 1` of row `g` and then of row `g + 8`.
// An output may share a register with an input, so none is written before all are read.
DEVICE void multiply_16(u32 (&out)[4], u32 upper, u32 lower, u32 b, u32 start) {
  asm("\n//>=80 mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
      "\n//<80 { .reg .b32 a, b;"
      "\n//<80 mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {a, b}, {%4}, {%6}, {%7, %7};"
      "\n//<80 mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%5}, {%6}, {%7, %7};"
      "\n//<80 mov.b32 %0, a; mov.b32 %1, b; }\n"
      : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
      : "r"(upper), "r"(lower), "r"(b), "r"(start));
}

// The same with 32 terms: index 1 of each operand holds bytes `16 + 4t..`.
DEVICE void multiply_32(u32 (&out)[4], const u32 (&upper)[2], const u32 (&lower)[2], const u32 (&b)[2], u32 start) {
  asm("\n//>=80 mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %6, %5, %7}, {%8, %9},"
      " {%10, %10, %10, %10};"
      "\n//<80 { .reg .b32 a, b, c, d;"
      "\n//<80 mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {a, b}, {%4}, {%8}, {%10, %10};"
      "\n//<80 mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {c, d}, {%6}, {%8}, {%10, %10};"
      "\n//<80 mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {a, b}, {%5}, {%9}, {a, b};"
      "\n//<80 mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%7}, {%9}, {c, d};"
      "\n//<80 mov.b32 %0, a; mov.b32 %1, b; }\n"
      : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
      : "r"(upper[0]), "r"(upper[1]), "r"(lower[0]), "r"(lower[1]), "r"(b[0]), "r"(b[1]), "r"(start));
}
