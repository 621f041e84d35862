//! A forecast from the past: find tokens that were routed like the latest, and expect what followed them.

/// A bank remembers this many tokens, or fewer if they would have more than `PAST_IDS` ids.
const PAST_TOKENS: usize = 1024;
const PAST_IDS: usize = 8192;
/// How many of the most similar tokens vote, each with its likeness to the power of `SHARPNESS`.
const NEIGHBOURS: usize = 16;
const SHARPNESS: i32 = 4;
/// The `n`th token after a neighbour counts `1 / n`, up to this one.
const AHEAD: usize = 64;
/// Likeness forgets by `e` to this power in the course of a token.
const FORGETTING: f32 = 1.5;
/// Added to each overlap, to keep a decaying likeness and its powers clear of subnormal numbers.
const LEAST_OVERLAP: f32 = 1e-4;

pub(crate) struct Recall {
    /// For each bank, its latest rows, oldest first.
    past: Vec<Vec<u32>>,
    /// How alike routing has lately been to that of `index + 1` tokens earlier. All banks add to it,
    /// because one row says little.
    likeness: Vec<f32>,
    /// Scratch for ranking `likeness`.
    ranked: Vec<u64>,
    /// Scratch with an entry for each expert of the largest bank.
    shares: Vec<f32>,
}

fn widest(experts_per_bank: &[usize]) -> usize {
    experts_per_bank.iter().copied().max().unwrap_or(0)
}

impl Recall {
    pub fn new(experts_per_bank: &[usize]) -> Self {
        Self {
            past: experts_per_bank.iter().map(|_| Vec::with_capacity(PAST_IDS)).collect(),
            likeness: vec![0.0; PAST_TOKENS],
            ranked: Vec::with_capacity(PAST_TOKENS),
            shares: vec![0.0; widest(experts_per_bank)],
        }
    }

    pub fn bytes(experts_per_bank: &[usize]) -> usize {
        experts_per_bank.len() * (size_of::<Vec<u32>>() + PAST_IDS * size_of::<u32>())
            + PAST_TOKENS * (size_of::<f32>() + size_of::<u64>())
            + widest(experts_per_bank) * size_of::<f32>()
    }

    /// Remembers a step, and gives each expert's share of the uses expected after its last row.
    pub fn forecast(&mut self, bank: usize, ids: &[u32], used: usize) -> &[f32] {
        let pace = (FORGETTING / self.past.len() as f32).min(1.0);
        let past = &mut self.past[bank];
        let room = PAST_TOKENS.min(PAST_IDS / used) * used;
        let fresh = &ids[ids.len().saturating_sub(room)..];
        past.drain(..(past.len() + fresh.len()).saturating_sub(room));
        past.extend_from_slice(fresh);

        self.shares.fill(0.0);
        for &id in &ids[ids.len() - used..] {
            self.shares[id as usize] = 1.0 / used as f32;
        }
        self.ranked.clear();
        for (index, (row, likeness)) in past.rchunks_exact(used).skip(1).zip(&mut self.likeness).enumerate() {
            let overlap: f32 = row.iter().map(|&id| self.shares[id as usize]).sum();
            *likeness += pace * (overlap + LEAST_OVERLAP - *likeness);
            // Positive floats sort as their bits do: the most alike come first, then the most recent.
            self.ranked.push(u64::from(!likeness.to_bits()) << 32 | index as u64);
        }
        if self.ranked.len() > NEIGHBOURS {
            self.ranked.select_nth_unstable(NEIGHBOURS);
        }

        self.shares.fill(0.0);
        let mut total = f32::MIN_POSITIVE;
        for index in self.ranked.iter().take(NEIGHBOURS).map(|&key| key as u32 as usize) {
            let vote = self.likeness[index].powi(SHARPNESS);
            let following = past[past.len() - (index + 1) * used..].chunks_exact(used);
            for (n, row) in (1..=AHEAD).zip(following) {
                let vote = vote / n as f32;
                row.iter().for_each(|&id| self.shares[id as usize] += vote);
                total += vote * used as f32;
            }
        }
        self.shares.iter_mut().for_each(|share| *share /= total);
        &self.shares
    }
}
