// Softmax attention. With many rows, a block takes its heads through every span in order. With few, each span has
// blocks of its own, and a second kernel merges their results in the same order.
#pragma once
#include <attention/span.cuh>

struct Source {
  // A window's value, or 0 for a log.
  u64 value;
  // A log's selection, or 0.
  u64 ids;
  // The values in an entry of keys and of values, or 0 if there is no such source.
  u32 widths[2];
  // Of a window in its block, in floats, or of the two logs in a page, in bytes.
  u32 offsets[2];
  // A window's depth, or the logarithm of a log's stride.
  u32 reach;
  u32 id_count, id_block, unused;
};

// `blockIdx.x` counts rows and within them tiles of heads, `y` spans if they are apart, and `z` columns of values.
struct Attention {
  u64 places, queries, out, sinks;
  // For each row and head: the softmax so far; and for each of its spans too, a softmax and weighted values.
  u64 running, softmaxes, parts;
  Source sources[2];
  u32 heads, kv_heads, key_width, value_width;
  float scale;
  u32 log_bytes, vector;
  // The slabs of values that a block has.
  u32 slabs;
  // The spans of this pass, and whether it is the last.
  u32 first_span, spans, last, unused;
};

// The keys that a row sees, numbered as in `forebay_device::reference::attention`.
struct Visible {
  u32 start = 0, end = 0;

  DEVICE Visible(const Source& source, u32 position) {
    if (!source.widths[0]) return;
    if (source.value) {
      end = position + 1, start = end - least(end, source.reach);
    } else {
      end = (position + 1) >> source.reach;
      if (source.ids) end = least(quotient(end, source.id_block), source.id_count) * source.id_block + rest(end, source.id_block);
    }
  }

  DEVICE u32 spans() const { return ceiling(end, SPAN) - start / SPAN; }
};

// The address of a key (side 0) or a value (side 1) for a key head.
DEVICE u64 locate(const Attention& p, const Source& source, const Place& place, u32 row, u32 head, u32 key, u32 side) {
  u32 width = source.widths[side], column = quotient(width, p.kv_heads) * head;
  if (source.value) return (u64)(History(place, row, source.value, source.offsets[0], source.reach, width)[key] + column);
  if (source.ids) {
    u32 blocks = quotient((place.position + 1) >> source.reach, source.id_block), index = quotient(key, source.id_block);
    u32 block = index < least(blocks, source.id_count) ? at<u32>(source.ids)[(u64)row * source.id_count + index] : blocks;
    key = block * source.id_block + rest(key, source.id_block);
  }
  return entry_address(place, source.offsets[side], source.reach, width * p.log_bytes, key) + column * p.log_bytes;
}

struct alignas(8) Softmax {
  float max, sum;

  static DEVICE Softmax start(const Attention& p, u32 head) {
    return p.sinks ? Softmax{at<float>(p.sinks)[head], 1.0f} : Softmax{-infinity(), 0.0f};
  }

  // Returns the factors of the values so far and of the span's.
  DEVICE float2 merge(Softmax span) {
    float next = larger(max, span.max), before = exponential(max - next), own = exponential(span.max - next);
    max = next, sum = fused(span.sum, own, sum * before);
    return {before, own};
  }
};

// Turns one head's dot products into the weights of its values.
DEVICE Softmax weigh_span(const float (&dots)[2], u32 count, float scale, float* weights) {
  float max = -infinity();
#pragma unroll
  for (u32 i = 0; i < 2; i++) max = lane() + i * 32 < count ? larger(max, dots[i] * scale) : max;
  max = warp_max(max);
#pragma unroll
  for (u32 i = 0; i < 2; i++) weights[lane() + i * 32] = lane() + i * 32 < count ? exponential(dots[i] * scale - max) : 0;
  sync_warp();
  return {max, team_sum(SPAN, [&](float sum, u32 i) { return sum + weights[i]; })};
}

DEVICE void write_four(const Attention& p, float* row, u32 col, float4 x) {
  if (col >= p.value_width) return;
  if (p.vector) {
    *(float4*)(row + col) = x;
    return;
  }
  row[col] = x.x;
  if (col + 1 < p.value_width) row[col + 1] = x.y;
  if (col + 2 < p.value_width) row[col + 2] = x.z;
  if (col + 3 < p.value_width) row[col + 3] = x.w;
}

template <u32 HEADS, bool APART>
DEVICE void attend(const Attention& p) {
  Span<HEADS>& shared = *(Span<HEADS>*)shared_memory();
  u32 sharing = p.heads / p.kv_heads, tiles = ceiling(sharing, 8 * HEADS);
  u32 row = blockIdx.x / (tiles * p.kv_heads), kv_head = blockIdx.x / tiles % p.kv_heads;
  u32 skipped = blockIdx.x % tiles * 8 * HEADS, heads = least(8 * HEADS, sharing - skipped);
  u32 first_head = kv_head * sharing + skipped, own = warp() * HEADS, first_col = blockIdx.z * p.slabs * SLAB;
  u64 line = (u64)row * p.heads + first_head;
  Place place = at<Place>(p.places)[row];
  Visible near(p.sources[0], place.position), far(p.sources[1], place.position);
  u32 first = APART ? p.first_span + blockIdx.y : 0, end = near.spans() + far.spans();
  if (APART) end = least(end, first + 1);

  auto out = [&](u32 h) { return at<float>(p.out) + (line + own + h) * p.value_width; };
  Softmax softmax[HEADS];
#pragma unroll
  for (u32 h = 0; h < HEADS; h++) softmax[h] = Softmax::start(p, first_head + least(own + h, heads - 1));
  await_inputs();
  for (u32 index = first; index < end; index++) {
    bool second = index >= near.spans();
    const Source& source = p.sources[second];
    Visible visible = second ? far : near;
    u32 edge = (visible.start / SPAN + index - (second ? near.spans() : 0)) * SPAN;
    u32 start = most(edge, visible.start), count = least(edge + SPAN, visible.end) - start;
    if (threadIdx.x < 2 * SPAN && threadIdx.x % SPAN < count) {
      u32 side = threadIdx.x / SPAN, key = threadIdx.x % SPAN;
      u64 address = shared.rows[side][key] = locate(p, source, place, row, kv_head, start + key, side);
      u32 size = source.value ? 4 : p.log_bytes, from = side ? first_col * size : 0;
      u32 to = size * (side ? least(p.value_width, first_col + p.slabs * SLAB) : p.key_width);
      for (u32 i = from; APART && i < to; i += 128) prefetch(at<u8>(address + i));
    }
    sync_block();
    Storage storage = {!source.value && p.log_bytes == 2, p.vector != 0};
    float dots[HEADS][2];
    shared.scores(at<float>(p.queries) + line * p.key_width, heads, count, storage, p.key_width, dots);

    float2 factors[HEADS];
#pragma unroll
    for (u32 h = 0; h < HEADS; h++) {
      if (own >= heads) break;
      Softmax span = weigh_span(dots[h], count, p.scale, shared.weights[own + h]);
      if (!APART) {
        factors[h] = softmax[h].merge(span);
      } else if (own + h < heads && !lane() && !blockIdx.z) {
        at<Softmax>(p.softmaxes)[(line + own + h) * p.spans + blockIdx.y] = span;
      }
    }
#pragma unroll 1
    for (u32 slab = 0; slab < p.slabs; slab++) {
      u32 col = first_col + slab * SLAB;
      if (col >= p.value_width) break;
      shared.stage(shared.rows[1], count, storage, col, p.value_width);
      if (own >= heads) continue;
      // The sums so far wait in `out`, as they would take too many registers.
      float4 parts[HEADS] = {}, sums[HEADS] = {};
#pragma unroll
      for (u32 h = 0; h < HEADS; h++) {
        if (APART || !index || own + h >= heads) break;
        if (col + lane() * 4 >= p.value_width) break;
        sums[h] = p.vector ? F32::aligned((const u8*)out(h), col + lane() * 4)
                           : read_four<F32>((const u8*)out(h), col + lane() * 4, p.value_width, false, 0.0f);
      }
#pragma unroll 2
      for (u32 key = 0; key < count; key += 4) {
        float4 v[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++) v[i] = *(const float4*)&shared.slab[key + i][lane() * 4];
#pragma unroll
        for (u32 h = 0; h < HEADS; h++) {
          float4 w = *(const float4*)&shared.weights[own + h][key], &sum = parts[h];
#define CHAIN(c) fused(v[3].c, w.w, fused(v[2].c, w.z, fused(v[1].c, w.y, fused(v[0].c, w.x, sum.c))))
          sum = {CHAIN(x), CHAIN(y), CHAIN(z), CHAIN(w)};
        }
      }
#pragma unroll
      for (u32 h = 0; h < HEADS; h++) {
        if (own + h >= heads) break;
        float4 sum = sums[h], part = parts[h];
        if (APART) {
          write_four(p, at<float>(p.parts) + ((line + own + h) * p.spans + blockIdx.y) * p.value_width, col + lane() * 4, part);
        } else {
          float last = index + 1 == end ? 1.0f / softmax[h].sum : 1.0f;
#define MERGED(c) fused(part.c, factors[h].y, sum.c * factors[h].x) * last
          write_four(p, out(h), col + lane() * 4, {MERGED(x), MERGED(y), MERGED(z), MERGED(w)});
        }
      }
    }
  }
  // A row may see nothing but its sink.
  for (u32 i = 0; !APART && !end && i < p.slabs * HEADS; i++) {
    if (own + i % HEADS < heads) write_four(p, out(i % HEADS), first_col + i / HEADS * SLAB + lane() * 4, four(0));
  }
}

// One block for each row and head. Between passes, `out` holds the sum so far.
DEVICE void merge_spans(const Attention& p) {
  u64 line = blockIdx.x;
  u32 position = at<Place>(p.places)[blockIdx.x / p.heads].position;
  u32 all = Visible(p.sources[0], position).spans() + Visible(p.sources[1], position).spans();
  u32 spans = least(p.spans, all - least(all, p.first_span));
  Softmax before = Softmax::start(p, blockIdx.x % p.heads);
  await_inputs();
  if (p.first_span) before = at<Softmax>(p.running)[line];
  sync_block();
  for (u32 col = threadIdx.x; col < p.value_width; col += blockDim.x) {
    float* out = at<float>(p.out) + line * p.value_width + col;
    float sum = p.first_span ? *out : 0;
    Softmax softmax = before;
    struct Part {
      Softmax softmax;
      float value;
    };
    auto read = [&](u32 span) {
      u64 index = line * p.spans + span;
      return Part{at<Softmax>(p.softmaxes)[index], at<float>(p.parts)[index * p.value_width + col]};
    };
    in_batches<12>(spans, read, [&](Part part, u32) {
      float2 factors = softmax.merge(part.softmax);
      sum = fused(part.value, factors.y, sum * factors.x);
    });
    *out = p.last ? sum * (1.0f / softmax.sum) : sum;
    if (!col) at<Softmax>(p.running)[line] = softmax;
  }
}
