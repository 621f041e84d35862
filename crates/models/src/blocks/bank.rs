//! A layer's routed experts, from any of the ways in which they are stored.

use forebay_format::Matrix;
use forebay_program::Expert;

use crate::Result;
use crate::source::Tensors;

/// The names of a layer's experts. Triples are gate, up and down.
#[derive(Clone, Copy)]
pub enum Storage {
    /// Three tensors for each expert, named `prefix.id.suffix`.
    Separate { prefix: &'static str, suffixes: [&'static str; 3] },
    /// Three tensors with one expert after the other.
    Stacked([&'static str; 3]),
    /// As stacked, but each expert's gate rows and then its up rows are in one tensor.
    Fused { gate_up: &'static str, down: &'static str },
}

/// The two ways in which transformers saves experts.
pub const MLP_EXPERTS: &[Storage] = &[
    Storage::Separate {
        prefix: "mlp.experts",
        suffixes: ["gate_proj.weight", "up_proj.weight", "down_proj.weight"],
    },
    Storage::Fused { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" },
];

impl Storage {
    fn is_in(self, tensors: &Tensors) -> bool {
        match self {
            Self::Separate { prefix, suffixes: [gate, ..] } => tensors.has(&format!("{prefix}.0.{gate}")),
            Self::Stacked([name, ..]) | Self::Fused { gate_up: name, .. } => tensors.has(name),
        }
    }
}

/// Exactly `count` experts, from `hidden` values through `inner` and back.
pub fn experts(
    tensors: &Tensors,
    released: &'static [Storage],
    count: usize,
    inner: usize,
    hidden: usize,
) -> Result<Vec<Expert>> {
    let storages = tensors.storages(released);
    // If none is there, reading the usual one names a tensor that is missing.
    let storage = storages.iter().find(|storage| storage.is_in(tensors)).unwrap_or(&storages[0]);
    let stack = |name, rows, cols| tensors.get(name, &[count, rows, cols]);
    let part = |matrix: &Matrix, index: usize, rows: usize| matrix.slice(index * rows..(index + 1) * rows);
    match *storage {
        Storage::Separate { prefix, suffixes: [gate, up, down] } => {
            let reason = format_args!("the router knows only {count} experts");
            tensors.absent(&format!("{prefix}.{count}.{gate}"), reason)?;
            let expert = |id| {
                let get = |suffix, rows, cols| tensors.get(&format!("{prefix}.{id}.{suffix}"), &[rows, cols]);
                let (gate, up) = (get(gate, inner, hidden)?, get(up, inner, hidden)?);
                Ok(Expert { gate, up, down: get(down, hidden, inner)? })
            };
            (0..count).map(expert).collect()
        }
        Storage::Stacked([gate, up, down]) => {
            let (gate, up) = (stack(gate, inner, hidden)?, stack(up, inner, hidden)?);
            let down = stack(down, hidden, inner)?;
            let expert = |id| {
                let (gate, up) = (part(&gate, id, inner)?, part(&up, id, inner)?);
                Ok(Expert { gate, up, down: part(&down, id, hidden)? })
            };
            (0..count).map(expert).collect()
        }
        Storage::Fused { gate_up, down } => {
            let (both, down) = (stack(gate_up, 2 * inner, hidden)?, stack(down, hidden, inner)?);
            let expert = |id| {
                let (gate, up) = (part(&both, 2 * id, inner)?, part(&both, 2 * id + 1, inner)?);
                Ok(Expert { gate, up, down: part(&down, id, hidden)? })
            };
            (0..count).map(expert).collect()
        }
    }
}
