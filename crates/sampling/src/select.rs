//! Top-k and top-p in linear time.

use std::cmp::Ordering;

use crate::row::{self, Row};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub id: u32,
    pub logit: f32,
    pub weight: u64,
}

impl Candidate {
    fn new(id: usize, logit: f32) -> Self {
        // Adding zero turns -0 into +0, so that the two tie.
        Self { id: id as u32, logit: logit + 0.0, weight: 0 }
    }
}

pub(crate) fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id))
}

pub(crate) fn mass(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

/// Fills `out` with the best `k` finite logits in order of id. `k` is at least 1.
pub(crate) fn top_k(row: &Row, k: usize, out: &mut Vec<Candidate>) {
    let prune = |out: &mut Vec<Candidate>| {
        let worst = out.select_nth_unstable_by(k - 1, best_first).1.logit;
        out.truncate(k);
        worst
    };
    let room = 2 * k + 16;
    out.clear();
    out.reserve_exact(room.min(row.logits.len()));
    let mut floor = f32::NEG_INFINITY;
    for (first, logits, peak) in row.blocks() {
        // A logit equal to the floor loses the tie, since its id is higher.
        if peak <= floor {
            continue;
        }
        for (id, &logit) in (first..).zip(logits) {
            if logit > floor {
                out.push(Candidate::new(id, logit));
                if out.len() == room {
                    floor = prune(out);
                }
            }
        }
    }
    if out.len() > k {
        prune(out);
    }
    out.sort_unstable_by_key(|candidate| candidate.id);
}

/// A share `p` of a mass, and never nothing.
pub(crate) fn wanted(total: u64, p: f32) -> u64 {
    ((total as f64 * f64::from(p)).ceil() as u64).clamp(1, total)
}

/// Fills `out`, in order of id, with enough of the best tokens to hold a share `p` of the row's
/// `total` mass, and returns that share.
pub(crate) fn heaviest(row: &Row, total: u64, p: f32, out: &mut Vec<Candidate>) -> u64 {
    let wanted = wanted(total, p);
    // A few tokens usually hold enough, so the net widens only when they do not.
    let mut least = crate::math::ONE;
    out.clear();
    out.reserve_exact(row.logits.len());
    while mass(out) < wanted {
        least = (least >> 6).max(1);
        let floor = row::floor(least);
        out.clear();
        for (first, logits, _) in row.blocks().filter(|&(_, _, peak)| row.exponent(peak) >= floor) {
            let heavy = (first..).zip(logits).filter(|&(_, &logit)| row.exponent(logit) >= floor);
            out.extend(
                heavy
                    .map(|(id, &logit)| Candidate { weight: row.weight(logit), ..Candidate::new(id, logit) }),
            );
        }
    }
    wanted
}

/// Keeps the fewest of the best candidates that hold the `wanted` mass, in their present order.
pub(crate) fn top_p(candidates: &mut Vec<Candidate>, mut wanted: u64, scratch: &mut Vec<Candidate>) {
    // Together, candidates lighter than this weigh less than what may be dropped.
    let light = (mass(candidates) - wanted) / candidates.len() as u64;
    candidates.retain(|candidate| candidate.weight >= light);

    scratch.clear();
    scratch.reserve_exact(candidates.len());
    scratch.extend_from_slice(candidates);
    let mut undecided = scratch.as_mut_slice();
    while undecided.len() > 1 {
        let middle = undecided.len() / 2;
        undecided.select_nth_unstable_by(middle, best_first);
        let (better, worse) = undecided.split_at_mut(middle);
        let held = mass(better);
        if held >= wanted {
            undecided = better;
        } else {
            wanted -= held;
            undecided = worse;
        }
    }
    let last = undecided[0];
    candidates.retain(|candidate| best_first(candidate, &last).is_le());
}
