// Light ops of decode, where latency is all. A thread takes its columns through the ops in registers, and starts its
// reads together, some before the earlier kernels have ended. The folder `rows` says what each op means.
#include <rows/plain.cuh>
#include <rows/routing.cuh>
#include <rows/state.cuh>

constexpr u32 FETCHES = 4;

// Column `c` of an operand lies at `c / len * stride + c % len` of its row, and if `scalar` at `c / len * stride`.
struct Fetch {
  u64 address;
  // In floats. A param's is 0.
  u32 row_stride;
  // Columns from here on are 0.
  u32 width;
  u32 len, stride, scalar, unused;
};

// `blockIdx.x` counts rows, and `y` slices, which are whole groups or heads.
struct Strands {
  u64 places;
  u32 count, unused;
  Fetch fetches[FETCHES];
  // A byte of `vector` names each of an op's two operands: a fetch by its bit, or 0 for the last result. A mix's one operand
  // is its base, and it reads the rest itself. A norm's `c` is its input if the group is wider than a block.
  RowOp ops[MOST_OPS];
};

template <u32 V>
struct Strand {
  typedef Floats<V> Own;
  const RowOp& op;
  u32 row, col;
  bool inside;

  DEVICE float* staged() const { return (float*)shared_memory(); }

  DEVICE Own mix(Own sum) const {
    constexpr u32 BATCH = V == 1 ? 10 : 4;
    u32 parts = inside ? op.n[0] : 0, result = op.n[2] == 1 ? 0 : quotient(col, op.n[1]);
    const float* x = at<float>(op.a) + row * op.a_width + (col - result * op.n[1]);
    const float* weights = at<float>(op.b) + row * op.b_width + result;
#pragma unroll 1
    for (u32 first = 0; first < parts; first += BATCH) {
      Own terms[BATCH];
      float factors[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++, x += op.n[1], weights += op.n[2]) {
        terms[i] = {}, factors[i] = padding();
        if (first + i < parts) terms[i] = Own::at(x), factors[i] = *weights;
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) sum = sum.map([&](float sum, u32 j) { return fused(terms[i].x[j], factors[i], sum); });
    }
    return sum;
  }

  // A group is a multiple of a team's columns. n: the kind, the group, whether there is a weight, and the groups in a block.
  DEVICE Own norm(Own x, Own weights) const {
    u32 group = op.n[1], pieces = ceiling(group, 256), count = op.n[3] * pieces;
    float* terms = staged() + blockDim.x * V;
    const float* source = op.c ? at<float>(op.c) + row * op.a_width : staged();
    ((Own*)staged())[threadIdx.x] = x;
    sync_block();
#pragma unroll 1
    for (u32 first = warp() * 4; first < count; first += blockDim.x / 8) {
      u32 own = least(first + lane() / 8, count - 1), index = op.n[3] == 1 ? 0 : quotient(own, pieces);
      u32 start = (own - index * pieces) * 256;
      const float* piece = source + index * group + start;
      float sum = team_sum(least(256, group - start), [&](float sum, u32 i) { return fused(piece[i], piece[i], sum); });
      if (lane() % 8 == 0 && own == first + lane() / 8) terms[own] = sum;
    }
    sync_block();
    const float* own = terms + (op.n[3] == 1 ? 0 : quotient(threadIdx.x * V, group)) * pieces;
    float square = pieces == 1 ? *own : team_sum(pieces, [&](float sum, u32 i) { return sum + own[i]; });
    float factor = 1.0f / root((op.n[0] == L2 ? square : square / (float)group) + op.f[0]);
    return x.map([&](float x, u32 i) { return x * factor * (op.n[2] ? weights.x[i] : 1.0f); });
  }

  DEVICE Own rope(Own x) const {
    ((Own*)staged())[threadIdx.x] = x;
    sync_block();
    u32 place = rest(col, op.n[0]) - op.n[1];
    const float* angles = at<float>(op.b) + row * op.b_width;
    if (place < op.b_width) x = x.map([&](float, u32 i) { return turned(op, staged() + threadIdx.x * V + i, place + i, angles); });
    sync_block();
    return x;
  }

  // The input is one group, or its groups are whole records. n: the records in a row.
  DEVICE void round(Own x) const {
    float four[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) four[i] = V == 4 ? x.x[i % V] : shuffle(x.x[0], lane() % 8 * 4 + i);
    u32 index = V == 4 ? col / 4 : col / 32 * 8 + lane() % 8, record = index / 64;
    u8* out = at<u8>(op.out) + (row * op.n[1] + record) * RECORD;
    round_four({four[0], four[1], four[2], four[3]}, index % 64, record < op.n[1] && (V == 4 || lane() < 8) ? out : nullptr);
  }

  // A block has the whole row.
  DEVICE void top_k(float score) const {
    u32 *ranks = (u32*)staged(), *found = ranks + blockDim.x, rank = col < op.a_width ? rank_of(score) : 0, best = 0;
    u64* left = (u64*)(found + 2);
    sync_block();
    ranks[threadIdx.x] = rank;
    if (!threadIdx.x) *found = 0;
    sync_block();
#pragma unroll 4
    for (u32 id = lane(); id < blockDim.x; id += 32) best = most(best, ranks[id]);
    bool stays = rank >= floor_of(best, op.width) && col < op.a_width;
    if (stays) left[atomic_add(found, 1)] = standing(score, col);
    sync_block();
    if (!stays) return;
    u32 place = 0;
#pragma unroll 4
    for (u32 i = 0; i < *found; i++) place += left[i] > standing(score, col);
    if (place < op.width) at<u32>(op.out)[row * op.width + place] = col;
  }
};

// The sum over all taps but the last, which alone is of this step.
DEVICE float earlier_taps(const RowOp& op, const Place& place, u32 col) {
  u32 taps = op.n[2];
  auto back = [&](u32 tap) { return (taps - 1 - tap) * op.n[3]; };
  auto read = [&](u32 tap) {
    u32 slot = rest(place.position - least(back(tap), place.position), op.n[1]);
    return float2{at<float>(place.block)[op.n[0] + slot * op.width + col], at<float>(op.c)[col * taps + tap]};
  };
  float sum = 0;
  in_batches<3>(taps - 1, read, [&](float2 term, u32 tap) {
    if (back(tap) <= place.position) sum = fused(term.x, term.y, sum);
  });
  return sum;
}

template <u32 V>
DEVICE void strands(const Strands& p) {
  typedef Floats<V> Own;
  u32 row = blockIdx.x, col = (blockIdx.y * blockDim.x + threadIdx.x) * V;
  Place place = at<Place>(p.places)[row];
  Own fetched[FETCHES] = {}, last = {};
  const float* sources[FETCHES];
  auto fetch = [&](bool params) {
#pragma unroll
    for (u32 i = 0; i < FETCHES; i++) {
      const Fetch& own = p.fetches[i];
      if (col >= own.width || !own.row_stride != params) continue;
      if (V == 1 || !own.scalar) fetched[i] = Own::at(sources[i]);
      else fetched[i] = fetched[i].map([&](float, u32) { return *sources[i]; });
    }
  };
#pragma unroll
  for (u32 i = 0; i < FETCHES; i++) {
    const Fetch& own = p.fetches[i];
    u32 run = own.len < own.width ? quotient(col, own.len) : 0;
    sources[i] = at<float>(own.address) + row * own.row_stride + run * own.stride + (own.scalar ? 0 : col - run * own.len);
  }
  fetch(true);
  if (V == 1 && p.ops[0].kind == CONV && col < p.ops[0].width) last.x[0] = earlier_taps(p.ops[0], place, col);
  // The argument has left the caches since the last step, and this brings the ops back.
  const RowOp& own = p.ops[least(lane(), p.count - 1)];
  if (own.kind == POOL || own.n[4]) prefetch(sources[0]);
  await_inputs();
  fetch(false);
#pragma unroll 1
  for (u32 index = 0; index < p.count; index++) {
    const RowOp& op = p.ops[index];
    auto operand = [&](u32 which) {
      return last.map([&](float x, u32 j) {
#pragma unroll
        for (u32 i = 0; i < FETCHES; i++) x = which >> i & 1 ? fetched[i].x[j] : x;
        return x;
      });
    };
    Own a = operand(op.vector), b = operand(op.vector >> 8);
    Strand<V> strand = {op, row, col, col < op.width};
    Own* out = (Own*)(at<float>(op.out) + row * op.width + col);
    if (op.kind == ENTRIES) {
      last = a.map([&](float x, u32 i) { return apply(op, x, b.x[i]); });
    } else if (op.kind == MIX) {
      last = strand.mix(op.c ? a : Own{});
    } else if (op.kind == NORM) {
      last = strand.norm(a, b);
    } else if (op.kind == ROUND_TO_RECORDS) {
      strand.round(col < op.width ? a : Own{});
      continue;
    } else if (op.kind == COPY) {
      last = a;
    } else if (V == 1 && op.kind == CONV) {
      last.x[0] = fused(a.x[0], b.x[0], last.x[0]);
    } else if (op.kind == ROPE) {
      last = strand.rope(a);
    } else {
      if (op.kind == TOP_K) {
        if (V == 1) strand.top_k(a.x[0]);
      } else if (strand.inside && op.kind == KEEP) {
        *(Own*)(at<float>(place.block) + op.n[0] + rest(place.position, op.n[1]) * op.width + col) = a;
      } else if (strand.inside && !((place.position + 1) & ((1 << op.n[1]) - 1))) {
        u64 entry = entry_address(place, op.n[0], op.n[1], op.width * op.n[2], place.position >> op.n[1]);
#pragma unroll
        for (u32 i = 0; i < V; i++) put_in_log(entry, op.n[2], col + i, a.x[i]);
      }
      continue;
    }
    if (strand.inside) *out = last;
  }
}

KERNEL(single_columns, Strands, 1024, 1) { strands<1>(p); }
KERNEL(four_columns, Strands, 1024, 1) { strands<4>(p); }
