//! What the shaders are told. Each struct has a twin in `shaders/`, which explains its fields.

use bytemuck::{Pod, Zeroable};
pub use forebay_tasks::CHUNK;

macro_rules! twins {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }
    )*};
}

/// The size of a record of rounded activations.
pub const RECORD: usize = 320;

/// The most experts whose choices `group.comp` can sort.
pub const MOST_GROUPED: usize = 4096;

pub const WORD: usize = size_of::<f32>();

/// Where a param or a value lies, in a way that holds for every step: in words from the constants, or in words for
/// each row from the frame's values of tokens or of outputs. The default is none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ref(u32);

impl Ref {
    pub fn param(words: usize) -> Self {
        Self(1 << 30 | words as u32)
    }

    pub fn of_tokens(words: usize) -> Self {
        Self(2 << 30 | words as u32)
    }

    pub fn of_outputs(words: usize) -> Self {
        Self(3 << 30 | words as u32)
    }
}

twins! {
    Place {
        block: u64, pages: u64, position: u32, start: u32, end: u32, picked: u32, first_row: u32, unused: [u32; 3],
    }
    Pushed {
        frame: u64, constants: u64, workspace: u64, task: u64, tokens: u32, outputs: u32, results: u32, n: [u32; 3],
    }
    RowOp {
        kind: u32, width: u32, a_width: u32, b_width: u32, result: Ref, a: Ref, b: Ref, c: Ref,
        n: [u32; 6], f: [f32; 2],
    }
    Tile { slot: u64, first: u32, count: u32 }
    Product {
        base: u64, codebooks: u64, frame: u64, data: u32, scales: u32, factor: u32,
        x: u32, result: u32, tiles: u32, choices: u32, source: u32, rows: u32, cols: u32,
        first_row: u32, run_rows: u32, run_bytes: u32, x_run: u32, x_stride: u32, result_stride: u32,
        tokens: u32, used: u32, scale_bytes: u32, lanes: u32, teams: u32, limit: f32,
    }
    Inspection { values: u64, flag: u64, count: u32, each: u32 }
    Grouping { slots: u64, ids: u64, tiles: u64, choices: u64, count: u32, experts: u32, tile: u32, most_tiles: u32 }
    Source {
        value: Ref, ids: Ref, id_count: u32, id_block: u32, widths: [u32; 2], offsets: [u32; 2], reach: u32, bytes: u32,
    }
    Attention {
        sources: [Source; 2], source_count: u32, queries: Ref, result: Ref, sinks: Ref,
        heads: u32, kv_heads: u32, key_width: u32, value_width: u32, scale: f32,
    }
    Selection {
        queries: Ref, weights: Ref, weights_width: u32, result: Ref,
        heads: u32, width: u32, offset: u32, shift: u32, bytes: u32, count: u32,
    }
    Delta {
        queries: Ref, keys: Ref, values: Ref, decay: Ref, beta: Ref, result: Ref,
        cell: u32, heads: u32, key_heads: u32, value_width: u32, cyclic: u32,
    }
}

impl RowOp {
    /// The constants of `known.comp`.
    pub fn shape(mut self) -> impl Iterator<Item = usize> {
        const UNKNOWN: u32 = u32::MAX;
        let is = |kinds: &[Kind]| kinds.iter().any(|&kind| kind as u32 == self.kind);
        // Without the offsets of state, one pipeline serves every layer.
        let offsets = [(0, is(&[Kind::Store, Kind::Conv, Kind::Pool])), (3, is(&[Kind::Keep, Kind::Pool]))];
        // Its loop over the scores would be unrolled, and take longer to fetch than to run.
        let a_width = if is(&[Kind::TopK]) { UNKNOWN } else { self.a_width };
        offsets.into_iter().filter(|it| it.1).for_each(|(index, _)| self.n[index] = UNKNOWN);
        [self.kind, self.width, a_width, self.b_width].into_iter().chain(self.n).map(|word| word as usize)
    }
}

/// Where a product's tiles come from.
pub const LISTED: u32 = 1;
pub const DIRECT: u32 = 2;

#[derive(Clone, Copy)]
pub enum Kind {
    Copy,
    Pick,
    Join,
    Entries,
    Dots,
    Norm,
    Rope,
    Mix,
    Round,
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
