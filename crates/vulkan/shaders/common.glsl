// What every shader has: memory by address, threads, and the elementary functions.
#pragma use_vulkan_memory_model
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_shuffle : require

// SignedZeroInfNanPreserve, so that a fault reaches the logits.
spirv_execution_mode(capabilities = [4466], 4461, 32);

// Constants from 3 on are each shader's own. `src/kernels.rs` sets them all.
layout(local_size_x_id = 0) in;
const uint THREADS = gl_WorkGroupSize.x;
// No subgroup has fewer threads. At 1, no subgroup operation is used.
layout(constant_id = 1) const uint LANES = 1;
layout(constant_id = 2) const bool INTEGER_DOT = false;

#define u64 uint64_t
#define UNROLL [[unroll]]
#define ROLLED [[dont_unroll]]
// Subgroups are full, so this numbers the threads, and neighbours share a subgroup.
#define THREAD (LANES > 1 ? gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID : gl_LocalInvocationIndex)
// Every shader's push constants, `p`, begin with `origin`, since a large grid takes several dispatches.
#define GROUP (gl_WorkGroupID + uvec3(p.origin, 0))

#define POINTER(Name, type, bytes) \
  layout(buffer_reference, std430, buffer_reference_align = bytes) nonprivate buffer Name { type at; }
POINTER(Byte, uint8_t, 1);
POINTER(Pair, uint16_t, 2);
POINTER(Word, uint, 4);
POINTER(Word2, uvec2, 8);
POINTER(Word4, uvec4, 16);
POINTER(Float, float, 4);
POINTER(Float4, vec4, 16);
POINTER(Address, u64, 8);

// No allocation reaches 4 GiB, so offsets have 32 bits.
#define WORD(base, index) Word((base) + 4 * (index)).at
#define FLOAT(base, index) Float((base) + 4 * (index)).at

// A constant that the pipeline may have been spared.
const uint UNKNOWN = ~0u;
#define KNOWN_OR(constant, other) ((constant) != UNKNOWN ? (constant) : (other))

const uint NO_ID = ~0u, ONES = 0x01010101u;
#define INFINITY uintBitsToFloat(0x7f800000u)

uint ceiling(uint a, uint b) { return (a + b - 1) / b; }
float larger(float a, float b) { return b > a ? b : a; }

shared uint exchanged[LANES < 8 ? THREADS : 1];

// The value of the thread whose number differs in `bit`, within a team of eight. All threads must call it.
uint exchange(uint x, uint bit) {
  if (LANES >= 8 || bit < LANES) return subgroupShuffleXor(x, bit);
  exchanged[THREAD] = x;
  barrier();
  x = exchanged[THREAD ^ bit];
  barrier();
  return x;
}

float team_sum(float x) {
  UNROLL for (uint bit = 1; bit < 8; bit *= 2) x += uintBitsToFloat(exchange(floatBitsToUint(x), bit));
  return x;
}

// None of the numbers is NaN.
float team_max(float x) {
  UNROLL for (uint bit = 1; bit < 8; bit *= 2) x = larger(x, uintBitsToFloat(exchange(floatBitsToUint(x), bit)));
  return x;
}

float exponential(float x) { return x < -87.0 ? 0.0 : x > 88.0 ? INFINITY : exp2(x * 1.44269504); }
float sigmoid(float x) { return 1.0 / (1.0 + exponential(-x)); }
float silu(float x) { return x * sigmoid(x); }

// The reference's series, since `log` is loosely specified near 1.
float softplus(float x) {
  float u = exponential(-abs(x)), s = u / (2.0 + u), series = 2.0 / 15.0;
  UNROLL for (int odd = 13; odd > 0; odd -= 2) series = fma(series, s * s, 2.0 / float(odd));
  return fma(series, s, larger(0.0, x));
}

float swiglu(float gate, float up, float limit) {
  return silu(gate > limit ? limit : gate) * larger(up > limit ? limit : up, -limit);
}

// Rises with a score as top-k ranks it: the two zeros are equal, and NaN is the highest.
uint rank_of(float score) {
  uint x = floatBitsToUint(score), size = x & 0x7fffffffu;
  return size > 0x7f800000u ? ~0u : x >= 0x80000000u ? 0x80000000u - size : 0x80000000u + size;
}
