//! The kernels' arguments. Each has a twin in `kernels/`, which explains its fields.

use bytemuck::{Pod, Zeroable};
pub use forebay_tasks::{CHUNK, MOST_OPS};

macro_rules! twins {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }
    )*};
}

/// Operands that a launch of strands reads from memory.
pub const FETCHES: usize = 4;

/// Experts in one launch of a wave.
pub const MOST_LISTED: usize = 32;

/// Choices that a product can list in its argument.
pub const MOST_TILES_LISTED: usize = 16;

/// The size of a record of rounded activations.
pub const RECORD: usize = 288;

twins! {
    Place { block: u64, pages: u64, position: u32, start: u32, end: u32, unused: u32 }
    RowOp {
        out: u64, a: u64, b: u64, c: u64,
        kind: u32, vector: u32, width: u32, a_width: u32, b_width: u32, n: [u32; 5], f: [f32; 2],
    }
    Rows { places: u64, count: u32, slice: u32, ops: [RowOp; MOST_OPS] }
    Fetch { address: u64, row_stride: u32, width: u32, len: u32, stride: u32, scalar: u32, unused: u32 }
    Strands { places: u64, count: u32, unused: u32, fetches: [Fetch; FETCHES], ops: [RowOp; MOST_OPS] }
    Tile { slot: u64, first: u32, count: u32 }
    Tiles { tiles: u64, choices: u64, source: u32, unused: u32, listed: [Tile; MOST_TILES_LISTED] }
    Product {
        data: u64, scales: u64, factor: u64, grids: u64, x: u64, out: u64,
        rows: u32, cols: u32, first_row: u32, run_rows: u32, run_bytes: u32, x_stride: u32, x_run: u32,
        out_stride: u32, tokens: u32, tile: u32, used: u32, scale_kind: u32, split: u32, unused: u32,
        experts: Tiles,
    }
    Grouping {
        ids: u64, tiles: u64, choices: u64, table: u64, slots: [u64; MOST_LISTED], listed: [u32; MOST_LISTED],
        count: u32, experts: u32, tile: u32, most_tiles: u32,
    }
    Activation { hidden: u64, rounded: u64, experts: Tiles, inner: u32, limit: f32 }
    Delivery { rows: u64, choices: u64, out: u64, width: u32, unused: u32 }
    Inspection { values: u64, flag: u64, count: u64 }
    Source {
        value: u64, ids: u64,
        widths: [u32; 2], offsets: [u32; 2], reach: u32, id_count: u32, id_block: u32, unused: u32,
    }
    Attention {
        places: u64, queries: u64, out: u64, sinks: u64, running: u64, softmaxes: u64, parts: u64,
        sources: [Source; 2], heads: u32, kv_heads: u32, key_width: u32, value_width: u32, scale: f32,
        log_bytes: u32, vector: u32, slabs: u32, first_span: u32, spans: u32, last: u32, unused: u32,
    }
    Selection {
        places: u64, queries: u64, weights: u64, out: u64, scores: u64,
        heads: u32, width: u32, weights_width: u32, offset: u32, shift: u32, log_bytes: u32, vector: u32,
        count: u32, first_row: u32, most_entries: u32,
    }
    Delta {
        places: u64, starts: u64, queries: u64, keys: u64, values: u64, decay: u64, beta: u64, out: u64,
        cell: u32, heads: u32, key_heads: u32, key_width: u32, value_width: u32, cyclic: u32, batch: u32,
        unused: u32,
    }
}

#[derive(Clone, Copy)]
pub enum TileSource {
    Sorted = 1,
    Chosen,
    Listed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Copy,
    Join,
    Entries,
    Dots,
    Norm,
    Rope,
    Mix,
    RoundToRecords,
    Sinkhorn,
    Softmax,
    TopK,
    BestGroups,
    Weigh,
    Store,
    Keep,
    Conv,
    Pool,
}
