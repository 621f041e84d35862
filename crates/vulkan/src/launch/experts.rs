//! Dispatches of routed experts: gate and up, SwiGLU, and down.

use forebay_device::{Error, VramAssignment};
use forebay_program::BankId;

use super::products::{FEW, Matrices, input_bytes};
use crate::driver::{Commands, Launch};
use crate::kernels::{Shader, THREADS};
use crate::model::Step;
use crate::params::{DIRECT, Grouping, LISTED, MOST_GROUPED, Product, Tile, WORD};
use crate::schedule::rounds;

/// The choices of a request that the host serves, sorted by expert.
pub struct Sorted {
    /// Where each expert's choices end.
    ends: Vec<usize>,
    /// Empty once the device has them.
    choices: Vec<u32>,
    /// The tiles that earlier waves have used.
    tiles: usize,
}

impl Sorted {
    pub fn new(ids: &[u32], experts: usize) -> Self {
        let (mut ends, mut choices, mut start) = (vec![0; experts], vec![0; ids.len()], 0);
        ids.iter().for_each(|&id| ends[id as usize] += 1);
        ends.iter_mut().for_each(|end| start += std::mem::replace(end, start));
        for (choice, &id) in (0..).zip(ids) {
            choices[ends[id as usize]] = choice;
            ends[id as usize] += 1;
        }
        Self { ends, choices, tiles: 0 }
    }
}

/// Where dispatches find their tiles. See `find_tile` in `shaders/tiles.glsl`.
#[derive(Clone, Copy)]
struct Tiles {
    source: u32,
    base: u64,
    list: usize,
    choices: usize,
    /// The most choices in each, and how many there are.
    size: usize,
    count: usize,
}

impl Step<'_> {
    fn tile_for(&self, choices: usize, experts: usize) -> usize {
        match choices {
            _ if choices > experts * 2 * FEW => self.large_tile(choices / experts),
            _ if 2 * choices > 3 * experts => FEW,
            _ => 1,
        }
    }

    fn listed(&self, bank: BankId, first: usize, size: usize, count: usize) -> Tiles {
        let layer = self.tasks.layers[bank.0];
        let list = self.offset(layer.tiles) + first * size_of::<Tile>();
        Tiles { source: LISTED, base: 0, list, choices: self.offset(layer.choices), size, count }
    }

    /// All experts of a bank, which find their slots in its tables.
    pub(super) fn settled(&self, bank: BankId) -> Vec<Launch> {
        let (layer, of, mut launches) =
            (self.tasks.layers[bank.0], &self.schedule.program.banks[bank.0], Vec::new());
        let (experts, choices) = (of.experts.len(), self.extent.rows * of.used);
        for (kind, &table) in self.schedule.constants.tables[bank.0].iter().enumerate() {
            let (slots, size) = ((self.model.constants() + table).address, self.tile_for(choices, experts));
            // While few experts are chosen twice, sorting the choices would gain nothing.
            let tiles = if size == 1 || experts > MOST_GROUPED {
                Tiles {
                    source: DIRECT,
                    base: slots,
                    list: 0,
                    choices: self.offset(layer.ids),
                    size: 1,
                    count: choices,
                }
            } else {
                let most_tiles = choices.min(experts + choices / size);
                let grouping = Grouping {
                    slots,
                    ids: self.spot(layer.ids).address,
                    tiles: self.spot(layer.tiles).address,
                    choices: self.spot(layer.choices).address,
                    count: choices as u32,
                    experts: experts as u32,
                    tile: size as u32,
                    most_tiles: most_tiles as u32,
                };
                launches.push(Launch::new(Shader::Group.with(&[]), [1; 3], &grouping));
                self.listed(bank, 0, size, most_tiles)
            };
            self.experts(bank, kind, tiles, &mut launches);
        }
        launches
    }

    /// Records a wave. The host has seen the ids, so it lists the tiles itself.
    pub fn wave(
        &self,
        commands: &Commands,
        bank: BankId,
        sorted: &mut Sorted,
        mut wave: Vec<VramAssignment>,
    ) -> Result<(), Error> {
        let (layer, mut tiles, mut launches) = (self.tasks.layers[bank.0], Vec::new(), Vec::new());
        let kind = |it: &VramAssignment| self.schedule.kinds[bank.0].kind_of[it.expert];
        wave.sort_by_key(kind);
        for alike in wave.chunk_by(|a, b| kind(a) == kind(b)) {
            let (size, before) =
                (self.tile_for(alike.iter().map(|it| it.choices).sum(), alike.len()), tiles.len());
            for VramAssignment { expert, slot, choices } in alike {
                let (slot, end) = (self.model.slot(slot.index()).address, sorted.ends[*expert]);
                let tile =
                    |first: usize| Tile { slot, first: first as u32, count: size.min(end - first) as u32 };
                tiles.extend((end - choices..end).step_by(size).map(tile));
            }
            let listed = self.listed(bank, sorted.tiles + before, size, tiles.len() - before);
            self.experts(bank, kind(&alike[0]), listed, &mut launches);
        }
        assert!(sorted.tiles + tiles.len() <= self.len(layer.ids), "each choice is in one wave");
        commands.write(self.spot(layer.choices), &std::mem::take(&mut sorted.choices));
        commands.write(self.spot(layer.tiles) + sorted.tiles * size_of::<Tile>(), &tiles);
        sorted.tiles += tiles.len();
        commands.after_all();
        commands.launch_in_turn(&launches)
    }

    fn experts(&self, bank: BankId, kind: usize, tiles: Tiles, out: &mut Vec<Launch>) {
        let (layer, of) = (self.tasks.layers[bank.0], &self.schedule.program.banks[bank.0]);
        let (inner, width, hidden) =
            (of.experts[0].gate.rows, of.experts[0].gate.cols, self.offset(layer.hidden));
        let [gate, up, down] = self.schedule.kinds[bank.0].layouts[kind];
        let rounded = |format| rounds(self.schedule.layout.precision(), format);
        // Each side is an offset and a stride.
        let between = |x: [usize; 2], result: [usize; 2], matrix: Product| Product {
            source: tiles.source,
            base: tiles.base,
            tiles: tiles.list as u32,
            choices: tiles.choices as u32,
            x: x[0] as u32,
            x_stride: x[1] as u32,
            result: result[0] as u32,
            result_stride: result[1] as u32,
            ..matrix
        };
        let both = [hidden, 2 * inner * WORD];

        // Gate and up are two runs of one dispatch, unless their formats differ.
        let runs = if gate.format == up.format { 2 } else { 1 };
        for (side, planes) in [gate, up].into_iter().enumerate().step_by(runs) {
            let x = layer.rounded.filter(|_| rounded(planes.format));
            let input = [self.offset(x.unwrap_or(layer.x)), input_bytes(width, x.is_some())];
            let mut params =
                between(input, [hidden + side * inner * WORD, both[1]], self.of_matrix(planes, inner, width));
            (params.used, params.run_bytes) = (of.used as u32, up.offsets[0].unwrap_or(0) as u32);
            let matrices = Matrices { format: planes.format, rounded: x.is_some(), runs, params };
            out.push(self.product(matrices, tiles.size, tiles.count));
        }

        let (rounded, matrix) = (rounded(down.format), self.of_matrix(down, width, inner));
        let activated =
            if rounded { [self.offset(layer.rounded_hidden), input_bytes(inner, true)] } else { both };
        let params = Product { limit: layer.limit, ..between(both, activated, matrix) };
        let grid = [inner.div_ceil(4 * THREADS), tiles.count, tiles.size];
        out.push(Launch::new(Shader::Activate.with(&[rounded.into()]), grid, &params));
        let params = between(activated, [self.offset(layer.out), width * WORD], matrix);
        out.push(self.product(
            Matrices { format: down.format, rounded, runs: 1, params },
            tiles.size,
            tiles.count,
        ));
    }
}
