// Light ops, several in one launch. A block takes a row, or a slice of one, through them all.
#include <rows/plain.cuh>
#include <rows/routing.cuh>
#include <rows/state.cuh>

// `blockIdx.x` counts rows, and `y` slices.
struct Rows {
  u64 places;
  u32 count;
  // The columns in a slice.
  u32 slice;
  RowOp ops[MOST_OPS];
};

#define EITHER(function) op.vector ? function<4>(task) : function<1>(task)

KERNEL(rows, Rows, 1024, 1) {
  // The ops and their params have left the caches since the last step, so each warp fetches one's.
#pragma unroll 1
  for (u32 index = warp(); index < p.count; index += blockDim.x / 32) {
    const RowOp& op = p.ops[index];
    u32 len = op.b_width || blockIdx.x ? 0 : op.kind == NORM ? op.n[2] : op.kind == ENTRIES ? op.n[1] : 0;
#pragma unroll 1
    for (u32 i = lane() * 32; i < len; i += 1024) prefetch(at<float>(op.b) + i);
  }
  await_inputs();
#pragma unroll 1
  for (u32 index = 0; index < p.count; index++) {
    if (index) sync_block();
    const RowOp& op = p.ops[index];
    u32 from = blockIdx.y * p.slice;
    Task task = {op, at<Place>(p.places)[blockIdx.x], blockIdx.x, from, least(op.width, from + p.slice)};
    switch (op.kind) {
      case COPY: EITHER(copy); break;
      case JOIN: EITHER(join); break;
      case ENTRIES: EITHER(entries); break;
      case DOTS: dots(task); break;
      case NORM: EITHER(norm); break;
      case ROPE: EITHER(rope); break;
      case MIX: EITHER(mix); break;
      case ROUND_TO_RECORDS: round_to_records(task); break;
      case SINKHORN: sinkhorn(task); break;
      case SOFTMAX: softmax(task); break;
      case TOP_K: top_k(task); break;
      case BEST_GROUPS: best_groups(task); break;
      case WEIGH: weigh(task); break;
      case STORE: store(task); break;
      case KEEP: EITHER(keep); break;
      case CONV: conv(task); break;
      case POOL: pool(task); break;
    }
  }
}
