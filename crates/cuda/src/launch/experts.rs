//! Launches of routed experts: sort the choices, gate and up, SwiGLU, and down.

use forebay_program::BankId;

use super::products::{FEW, MANY, TURNS, Tiling, input_bytes};
use super::{Step, launch};
use crate::driver::Launch;
use crate::params::{
    Activation, CHUNK, Delivery, Grouping, MOST_LISTED, MOST_TILES_LISTED, Product, Tile, TileSource, Tiles,
};
use crate::schedule::rounds;

/// An expert of a wave.
#[derive(Clone, Copy)]
pub struct Listed {
    pub expert: usize,
    /// The address of its slot.
    pub slot: u64,
    pub choices: usize,
}

fn tile_for(choices: usize, experts: usize) -> usize {
    match choices {
        _ if choices > experts * FEW => MANY,
        _ if 2 * choices > 3 * experts => FEW,
        _ => 1,
    }
}

impl Step<'_> {
    /// All experts of a bank, which find their slots in its tables.
    pub(super) fn settled(&self, bank: BankId) -> Vec<Launch> {
        let (layer, rows) = (self.tasks().layers[bank.0], self.frame.extent.rows);
        let (experts, used) = (self.program().banks[bank.0].experts.len(), self.program().banks[bank.0].used);
        let (choices, mut launches) = (rows * used, Vec::new());
        for (kind, &table) in self.schedule.constants.tables[bank.0].iter().enumerate() {
            let table = self.constants + table as u64;
            // While few experts are chosen twice, sorting the choices would gain nothing.
            let (sparse, rounded) = (2 * choices <= experts, layer.rounded.is_some());
            if rows == 1 || sparse && (!rounded || 4 * choices <= experts) {
                let (ids, source) = (self.address(layer.ids), TileSource::Chosen as u32);
                let tiles = Tiles { tiles: table, choices: ids, source, ..Tiles::default() };
                self.experts(bank, kind, tiles, 1, choices, &mut launches);
            } else {
                let tile = if sparse { TURNS } else { tile_for(choices, experts).max(FEW) };
                let most_tiles = choices.min(experts + choices / tile);
                let grouping = Grouping { table, experts: experts as u32, ..Grouping::default() };
                self.grouped(bank, kind, grouping, tile, most_tiles, &mut launches);
            }
        }
        launches
    }

    /// `ids` are the request's.
    pub fn wave(&self, bank: BankId, mut wave: Vec<Listed>, ids: &[u32]) -> Vec<Launch> {
        let kind = |listed: &Listed| self.schedule.kinds[bank.0].kind_of[listed.expert];
        wave.sort_by_key(kind);
        let mut launches = Vec::new();
        for part in wave.chunk_by(|a, b| kind(a) == kind(b)).flat_map(|alike| alike.chunks(MOST_LISTED)) {
            let count = part.iter().map(|it| it.choices).sum();
            let tile = tile_for(count, part.len());
            if tile == 1 && count <= MOST_TILES_LISTED && self.frame.extent.decode {
                let mut tiles = Tiles { source: TileSource::Listed as u32, ..Tiles::default() };
                let chosen = ids.iter().zip(0..).filter_map(|(&id, first)| {
                    part.iter().find(|it| it.expert == id as usize).map(|it| Tile {
                        slot: it.slot,
                        first,
                        count: 1,
                    })
                });
                tiles.listed.iter_mut().zip(chosen).for_each(|(listed, tile)| *listed = tile);
                self.experts(bank, kind(&part[0]), tiles, 1, count, &mut launches);
                continue;
            }
            let mut grouping = Grouping { experts: part.len() as u32, ..Grouping::default() };
            for (index, listed) in part.iter().enumerate() {
                (grouping.listed[index], grouping.slots[index]) = (listed.expert as u32, listed.slot);
            }
            let tiles = part.iter().map(|it| it.choices.div_ceil(tile)).sum();
            self.grouped(bank, kind(&part[0]), grouping, tile, tiles, &mut launches);
        }
        launches
    }

    fn grouped(
        &self,
        bank: BankId,
        kind: usize,
        of: Grouping,
        tile: usize,
        count: usize,
        out: &mut Vec<Launch>,
    ) {
        let layer = self.tasks().layers[bank.0];
        let [ids, tiles, choices] = [layer.ids, layer.tiles, layer.choices].map(|value| self.address(value));
        let all = self.frame.extent.rows * self.program().banks[bank.0].used;
        let grouping = Grouping {
            ids,
            tiles,
            choices,
            count: all as u32,
            tile: tile as u32,
            most_tiles: count as u32,
            ..of
        };
        let threads = all.max(of.experts as usize).next_multiple_of(32).min(1024);
        out.push(launch(self.kernels.group, [1; 3], threads, (of.experts as usize + 2) * 4, &grouping));
        self.experts(
            bank,
            kind,
            Tiles { tiles, choices, source: TileSource::Sorted as u32, ..Tiles::default() },
            tile,
            count,
            out,
        );
    }

    fn experts(
        &self,
        bank: BankId,
        kind: usize,
        experts: Tiles,
        tile: usize,
        tiles: usize,
        out: &mut Vec<Launch>,
    ) {
        let (layer, of) = (self.tasks().layers[bank.0], &self.program().banks[bank.0]);
        let (inner, width, hidden) =
            (of.experts[0].gate.rows, of.experts[0].gate.cols, self.address(layer.hidden));
        let [gate, up, down] = self.schedule.kinds[bank.0].layouts[kind];
        let rounded = |format| rounds(self.schedule.layout.precision(), format);
        let tiling = |runs| Tiling { tile, tiles, runs };

        // Gate and up are two runs of one launch, unless their formats differ.
        let runs = if gate.format == up.format { 2 } else { 1 };
        for (side, planes) in [gate, up].into_iter().enumerate().step_by(runs) {
            let x = layer.rounded.filter(|_| rounded(planes.format));
            let product = Product {
                x: self.address(x.unwrap_or(layer.x)),
                out: hidden + (side * inner * size_of::<f32>()) as u64,
                experts,
                run_bytes: up.offsets[0].unwrap_or(0) as u32,
                x_stride: input_bytes(width, x.is_some()) as u32,
                out_stride: 2 * inner as u32,
                used: of.used as u32,
                ..self.of_matrix(planes, 0, inner, width)
            };
            out.push(self.product(planes.format, x.is_some(), tiling(runs), product));
        }

        let records = rounded(down.format).then(|| self.address(layer.rounded_hidden));
        let activation = Activation {
            hidden,
            rounded: records.unwrap_or(0),
            experts,
            inner: inner as u32,
            limit: layer.limit,
        };
        out.push(launch(self.kernels.activate, [inner.div_ceil(CHUNK), tiles, 1], 256, 0, &activation));
        let product = Product {
            x: records.unwrap_or(hidden),
            out: self.address(layer.out),
            experts,
            x_stride: records.map_or(input_bytes(2 * inner, false), |_| input_bytes(inner, true)) as u32,
            out_stride: width as u32,
            ..self.of_matrix(down, 0, width, inner)
        };
        out.push(self.product(down.format, records.is_some(), tiling(1), product));
    }

    /// Takes `count` results of the processor from the host's memory.
    pub fn deliver(&self, bank: BankId, rows: u64, choices: u64, count: usize) -> Launch {
        let layer = self.tasks().layers[bank.0];
        let (out, width) = (self.address(layer.out), self.program().width(layer.x));
        let delivery = Delivery { rows, choices, out, width: width as u32, unused: 0 };
        launch(self.kernels.deliver, [width.div_ceil(256), count, 1], 256, 0, &delivery)
    }
}
