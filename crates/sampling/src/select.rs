//! Top-k and top-p in linear time.

use std::cmp::Ordering;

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

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id))
}

pub(crate) fn mass(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

/// Fills `out` with the best `k` logits, or with all if `k` is 0, in order of id.
pub(crate) fn top_k(logits: &[f32], k: usize, out: &mut Vec<Candidate>) {
    out.clear();
    if k == 0 || k >= logits.len() {
        out.reserve_exact(logits.len());
        out.extend(logits.iter().enumerate().map(|(id, &logit)| Candidate::new(id, logit)));
        return;
    }
    let prune = |out: &mut Vec<Candidate>| {
        let worst = out.select_nth_unstable_by(k - 1, best_first).1.logit;
        out.truncate(k);
        worst
    };
    let room = (2 * k + 64).min(logits.len());
    out.reserve_exact(room);
    let mut floor = f32::NEG_INFINITY;
    for (id, &logit) in logits.iter().enumerate() {
        // A logit equal to the floor loses the tie, since its id is higher.
        if logit > floor {
            out.push(Candidate::new(id, logit));
            if out.len() == room {
                floor = prune(out);
            }
        }
    }
    if out.len() > k {
        prune(out);
    }
    out.sort_unstable_by_key(|candidate| candidate.id);
}

/// Keeps the fewest of the best candidates that hold a share `p` of the mass, in their present order.
pub(crate) fn top_p(candidates: &mut Vec<Candidate>, p: f32, scratch: &mut Vec<Candidate>) {
    let total = mass(candidates);
    let mut wanted = ((total as f64 * f64::from(p)).ceil() as u64).clamp(1, total);
    // Together, candidates lighter than this weigh less than what may be dropped.
    let light = (total - wanted) / candidates.len() as u64;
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
