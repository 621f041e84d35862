//! The key under which state is kept: a digest of all that can change one of its bits.

use forebay_experts::{ReadError, Source};
use forebay_format::{Extent, Matrix};
use forebay_program::{Input, Integers, Param, Program};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::Error;
use crate::plan::Split;

/// Raised whenever an op's arithmetic or the layout of state changes, so that older state is ignored.
pub const NUMERICS: u32 = 1;

/// Shared out evenly among the tensors, so a small model is read whole.
const SAMPLED_BYTES: usize = 256 << 20;

/// A tensor's share is read in up to this many evenly spaced pieces, each at least `LEAST_PIECE` long.
const PIECES: usize = 4;
const LEAST_PIECE: usize = 4096;

/// Small reads are slow unless several are under way.
const READERS: usize = 8;

fn matrices(program: &Program) -> impl Iterator<Item = &Matrix> {
    let params = program.params.iter().filter_map(|param| match param {
        Param::Stored(matrix, _) => Some(matrix),
        Param::Constant(_) => None,
    });
    let tables = program.inputs.iter().flat_map(|(_, input)| match input {
        Input::Embedding(table) | Input::Ngrams(table, _) => &table.0[..],
        Input::Routes(table, _) => std::slice::from_ref(table),
        Input::Angles { .. } | Input::Carried(_) => &[],
    });
    let hashes = program.inputs.iter().filter_map(|(_, input)| match input {
        Input::Ngrams(_, hash) => Some([&hash.multipliers, &hash.sizes, &hash.offsets]),
        _ => None,
    });
    let hashes = hashes.flatten().filter_map(|integers| match integers {
        Integers::Stored(matrix) => Some(matrix),
        _ => None,
    });
    let experts = program.banks.iter().flat_map(|bank| &bank.experts).flat_map(|expert| expert.matrices());
    program.weights.iter().chain(params).chain(tables).chain(hashes).chain(experts)
}

fn sample(source: &dyn Source, extents: &[Extent], share: usize) -> Result<u128, ReadError> {
    let mut digest = Xxh3::new();
    for extent in extents {
        let pieces = if extent.len <= share { 1 } else { (share / LEAST_PIECE).min(PIECES) };
        for piece in 0..pieces {
            let offset = extent.offset + (extent.len / pieces * piece) as u64;
            digest.update(&source.read_small(Extent {
                offset,
                len: extent.len.min(share) / pieces,
                ..*extent
            })?);
        }
    }
    Ok(digest.digest128())
}

pub fn fingerprint(plan: &Split, source: &dyn Source) -> Result<[u8; 16], Error> {
    let (program, mut digest) = (&*plan.program, Xxh3::new());
    let mut add =
        |part: &dyn std::fmt::Debug| digest.update(&xxh3_128(format!("{part:?}").as_bytes()).to_le_bytes());
    let cards =
        plan.stages.iter().map(|it| (it.portion.layers.start, it.plan.card().map(|card| &card.model)));
    let mut cards: Vec<_> = cards.collect();
    // A cut between devices of one kind changes no bit.
    cards.dedup_by_key(|(_, model)| *model);
    add(&(NUMERICS, plan.settings.precision, cards));
    // The ops hold the configuration and `--index-topk`, and the matrices hold the headers.
    add(&(&program.inputs, &program.nodes, &program.params, &program.logs, &program.windows, &program.cells));
    matrices(program).for_each(|matrix| add(matrix));

    let extents: Vec<_> = matrices(program).flat_map(Matrix::extents).collect();
    let share = (SAMPLED_BYTES / extents.len()).clamp(LEAST_PIECE, 1 << 20);
    std::thread::scope(|scope| {
        let spawn =
            |part| std::thread::Builder::new().spawn_scoped(scope, move || sample(source, part, share));
        let readers: Result<Vec<_>, _> = extents.chunks(extents.len().div_ceil(READERS)).map(spawn).collect();
        for reader in readers.map_err(forebay_device::Error::Thread)? {
            digest.update(&reader.join().expect("reading does not panic")?.to_le_bytes());
        }
        Ok(digest.digest128().to_le_bytes())
    })
}
