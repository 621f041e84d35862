// Decoded weights times f32 activations. Each result is eight chains as long as the row, so rows are decoded into
// shared memory by many threads, and summed from there.
#pragma once
#include <products/product.cuh>

// Floats after each row in shared memory, which keep four rows in different banks.
constexpr u32 SKEW = 8;

DEVICE float4 activations(const Product& p, const u8* input, u32 col, bool vector) {
  return read_four<F32>(input, col, p.cols, vector, 0.0f);
}

// Calls `reads` with a constant that says whether rows are multiples of 4 wide.
template <class Reads>
DEVICE void by_width(const Product& p, Reads reads) {
  F::GROUP || p.cols % 4 == 0 ? reads(true) : reads(false);
}

DEVICE void put(float* row, u32 block, u32 t, const float4 (&quad)[2]) {
  *(float4*)(row + block * 32 + t * 4) = quad[0];
  *(float4*)(row + block * 32 + 16 + t * 4) = quad[1];
}

// A block of 32 in `float_few`: each chain's four terms lie together, and the extra floats spread the banks.
constexpr u32 CHAINED = 36;

DEVICE void put_by_chain(float* row, u32 index, const float4 (&quad)[2]) {
  float2* to = (float2*)(row + index / 4 * CHAINED + index % 2 * 16 + index % 4 / 2 * 2);
  to[0] = {quad[0].x, quad[1].x}, to[2] = {quad[0].y, quad[1].y};
  to[4] = {quad[0].z, quad[1].z}, to[6] = {quad[0].w, quad[1].w};
}

// One token at a time, and `split` rows: 2, 4 or 8. Two warps sum 8,192 weights, while eight decode the next into
// their registers.
DEVICE void float_few(const Product& p) {
  Work work(p);
  if (!work.count) return;
  u32 len = quotient(8192, p.split), stride = len / 32 * CHAINED;
  float *weights = (float*)shared_memory(), *x = weights + p.split * stride;
  // The threads that decode a row.
  u32 team = len / 32, member = threadIdx.x & (team - 1), first_row = blockIdx.x * p.split;
  if (warp() >= 8) {
    u32 own = (threadIdx.x / 8) & (p.split - 1);
    await_inputs();
    for (u32 token = 0; token < work.count; token++) {
      float sum = 0;
      for (u32 first = 0; first < p.cols; first += len) {
        sync_block();
        sync_block();
        const float4 *a = (const float4*)(weights + own * stride) + lane() % 8, *b = (const float4*)x + lane() % 8;
        u32 end = (warp() - 8) * 4 < p.split ? least(len, p.cols - first) : 0;
#pragma unroll 1
        for (u32 col = 0; col < end; col += 1024, a += 8 * CHAINED, b += 8 * CHAINED) {
#pragma unroll
          for (u32 i = 0; i < 8 * CHAINED; i += CHAINED / 4) {
            float4 w = a[i], v = b[i];
            sum = fused(w.w, v.w, fused(w.y, v.y, fused(w.z, v.z, fused(w.x, v.x, sum))));
          }
        }
      }
#pragma unroll
      for (u32 bit = 1; bit < 8; bit *= 2) sum += exchange(sum, bit);
      if (lane() % 8 == 0 && threadIdx.x / 8 - 32 < p.split) work.write(token, first_row + own, sum);
    }
    return;
  }
  u32 own = quotient(threadIdx.x, team);
  Row row = work.row(first_row + own);
  for (u32 i = member * 128; i < work.row_bytes; i += team * 128) prefetch(row.data + i);
  float factor = work.factor();
  for (u32 token = 0; token < work.count; token++) {
#pragma unroll 1
    for (u32 first = 0; first < p.cols; first += len) {
      float4 quads[4][2], inputs[2][2];
      auto column = [&](u32 i) { return first + i / 2 * 2048 + threadIdx.x / 4 * 32 + i % 2 * 16 + threadIdx.x % 4 * 4; };
      // Padding is chosen later, so that nothing waits for these reads yet.
      auto read_inputs = [&] {
        const u8* input = work.input(token);
        by_width(p, [&](bool vector) {
#pragma unroll
          for (u32 i = 0; i < 4; i++) {
            u32 col = column(i) < least(first + len, p.cols) ? column(i) : 0;
            inputs[i / 2][i % 2] = vector ? F32::aligned(input, col) : activations(p, input, col, false);
          }
        });
      };
      if (token || first) read_inputs();
      by_width(p, [&](bool vector) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) decode(p, row, factor, first / 32 + (member + i * team) / 4, member % 4, vector, quads[i]);
      });
      sync_block();
#pragma unroll
      for (u32 i = 0; i < 4; i++) put_by_chain(weights + own * stride, member + i * team, quads[i]);
      if (!token && !first) await_inputs(), read_inputs();
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        if (column(i) >= p.cols) inputs[i / 2][i % 2] = four(0);
        if (i % 2 && column(i) < first + len) put_by_chain(x, threadIdx.x + i / 2 * 256, inputs[i / 2]);
      }
      sync_block();
    }
  }
}

// 64 rows, and 32 tokens at a time. Two threads share four rows by four tokens, each with four of the chains.
DEVICE void float_many(const Product& p) {
  constexpr u32 LEN = 128, STRIDE = LEN + SKEW;
  Work work(p);
  if (!work.count) return;
  await_inputs();
  float *weights = (float*)shared_memory(), *x = weights + 64 * STRIDE, factor = work.factor();
  u32 first_row = blockIdx.x * 64, rows = least(64, p.rows - first_row);
  u32 own_row = warp() / 2 * 16 + lane() / 2 % 4, own_token = warp() % 2 * 16 + lane() / 8, side = lane() % 2;
  Row row = work.row(first_row + threadIdx.x / 4);
  for (u32 first = 0; first < work.count; first += 32) {
    const u8* input = work.input(first + threadIdx.x / 8);
    bool busy = own_row / 16 * 16 < rows && first + own_token / 16 * 16 < work.count;
    float4 partial[4][4] = {};
    for (u32 col = 0; col < p.cols; col += LEN) {
      float4 staged[4], quads[4][2];
      by_width(p, [&](bool vector) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) staged[i] = activations(p, input, col + i * 32 + lane() % 8 * 4, vector);
#pragma unroll
        for (u32 i = 0; i < 4; i++) decode(p, row, factor, col / 32 + i, lane() % 4, vector, quads[i]);
      });
      sync_block();
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        *(float4*)(x + threadIdx.x / 8 * STRIDE + i * 32 + lane() % 8 * 4) = staged[i];
        put(weights + threadIdx.x / 4 * STRIDE, i, lane() % 4, quads[i]);
      }
      sync_block();
      if (!busy) continue;
#pragma unroll 2
      for (u32 k = side * 4; k < LEN; k += 8) {
        float4 a[4], b[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
          a[i] = *(const float4*)(weights + (own_row + i * 4) * STRIDE + k);
          b[i] = *(const float4*)(x + (own_token + i * 4) * STRIDE + k);
        }
#pragma unroll
        for (u32 i = 0; i < 16; i++) {
          float4 &sum = partial[i / 4][i % 4], w = a[i / 4], v = b[i % 4];
          sum = {fused(w.x, v.x, sum.x), fused(w.y, v.y, sum.y), fused(w.z, v.z, sum.z), fused(w.w, v.w, sum.w)};
        }
      }
    }
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
      float4 sum = partial[i / 4][i % 4];
      float total = (sum.x + sum.y) + (sum.z + sum.w);
      total += exchange(total, 1);
      if (side == 0) work.write(first + own_token + i % 4 * 4, first_row + own_row + i / 4 * 4, total);
    }
  }
}

// `x * weight` for four tokens. A thread has the eight columns of a quad, and goes down the run's rows.
DEVICE void transposed_product(const Product& p) {
  Work work(p);
  await_inputs();
  u32 index = blockIdx.x * blockDim.x + threadIdx.x, block = index / 4, t = index % 4;
  const float* inputs[4];
#pragma unroll
  for (u32 token = 0; token < 4; token++) inputs[token] = (const float*)work.input(token);
  float factor = work.factor(), sums[4][8] = {};
#pragma unroll 4
  for (u32 row = 0; row < p.rows; row++) {
    float4 quad[2];
    decode(p, work.row(row), factor, block, t, F::GROUP || p.cols % 4 == 0, quad);
    float weights[8] = {quad[0].x, quad[0].y, quad[0].z, quad[0].w, quad[1].x, quad[1].y, quad[1].z, quad[1].w};
#pragma unroll
    for (u32 i = 0; i < 32; i++) sums[i / 8][i % 8] = fused(weights[i % 8], inputs[i / 8][row], sums[i / 8][i % 8]);
  }
#pragma unroll
  for (u32 i = 0; i < 32; i++) {
    u32 token = i / 8, col = block * 32 + i % 8 / 4 * 16 + t * 4 + i % 4;
    float* out = at<float>(p.out) + (u64)(work.first + token) * p.out_stride + blockIdx.z * p.cols;
    if (token < work.count && col < p.cols) out[col] = sums[token][i % 8];
  }
}
