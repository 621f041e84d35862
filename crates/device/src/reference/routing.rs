//! The choice of experts.

use std::cmp::Ordering;

use forebay_program::{Groups, Scoring};

use super::math::{sigmoid, softmax, softplus};
use super::rows::each;

/// [`Op::Score`](forebay_program::Op::Score).
#[inline(always)]
#[expect(clippy::redundant_closure, reason = "only a closure can be marked as always inlined")]
pub fn score(logits: &[f32], scoring: Scoring, out: &mut [f32]) {
    match scoring {
        Scoring::Softmax => {
            out.copy_from_slice(logits);
            softmax(out);
        }
        Scoring::SqrtSoftplus => each(
            logits,
            out,
            #[inline(always)]
            |x| softplus(x).sqrt(),
        ),
        Scoring::Sigmoid => each(
            logits,
            out,
            #[inline(always)]
            |x| sigmoid(x),
        ),
    }
}

/// The order of ids in every top-k: by falling score, then by rising id. The two zeros are equal,
/// and NaN comes first, so that it reaches the logits and fails the request.
#[inline(always)]
pub fn rank(scores: &[f32], a: u32, b: u32) -> Ordering {
    let (first, second) = (scores[a as usize], scores[b as usize]);
    second.partial_cmp(&first).unwrap_or_else(|| second.is_nan().cmp(&first.is_nan())).then(a.cmp(&b))
}

/// [`Op::TopK`](forebay_program::Op::TopK).
#[inline(always)]
pub fn top_k(scores: &[f32], out: &mut [u32]) {
    for id in 0..scores.len() {
        let mut place = id.min(out.len());
        while place > 0 && rank(scores, id as u32, out[place - 1]).is_lt() {
            if place < out.len() {
                out[place] = out[place - 1];
            }
            place -= 1;
        }
        if let Some(out) = out.get_mut(place) {
            *out = id as u32;
        }
    }
}

/// [`Op::BestGroups`](forebay_program::Op::BestGroups).
#[inline(always)]
pub fn best_groups(scores: &[f32], groups: Groups, out: &mut [f32]) {
    let size = scores.len() / groups.count;
    let merits = &mut [0.0; Groups::MOST][..groups.count];
    for (merit, scores) in merits.iter_mut().zip(scores.chunks_exact(size)) {
        let best = &mut [0; 2][..groups.judged_by];
        top_k(scores, best);
        *merit = best.iter().fold(0.0, |sum, &id| sum + scores[id as usize]);
    }
    let kept = &mut [0; Groups::MOST][..groups.kept];
    top_k(merits, kept);
    out.fill(f32::NEG_INFINITY);
    for start in kept.iter().map(|&group| group as usize * size) {
        out[start..][..size].copy_from_slice(&scores[start..][..size]);
    }
}

/// [`Op::Weigh`](forebay_program::Op::Weigh).
#[inline(always)]
pub fn weigh(scores: &[f32], ids: &[u32], normalise: bool, scale: f32, out: &mut [f32]) {
    // The addend keeps scores that all vanished from becoming NaN.
    let divisor = if normalise { ids.iter().fold(1e-20, |sum, &id| sum + scores[id as usize]) } else { 1.0 };
    for (out, &id) in out.iter_mut().zip(ids) {
        *out = scores[id as usize] / divisor * scale;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lowest_id_and_nan_is_chosen() {
        let mut ids = [0; 5];
        top_k(&[-0.0, 2.0, 0.0, -1.0, 2.0, -f32::NAN, 0.0], &mut ids);
        assert_eq!(ids, [5, 1, 4, 0, 2]);
    }

    #[test]
    fn groups_are_judged_by_their_best_one_or_two() {
        const OUT: f32 = f32::NEG_INFINITY;
        let (scores, mut out) = ([-9.0, 5.0, 0.0, 3.0, 1.0, 3.0, 2.0, 4.0, 2.0], [0.0; 9]);
        best_groups(&scores, Groups { count: 3, kept: 2, judged_by: 1 }, &mut out);
        assert_eq!(out, [-9.0, 5.0, 0.0, OUT, OUT, OUT, 2.0, 4.0, 2.0]);
        best_groups(&scores, Groups { count: 3, kept: 1, judged_by: 2 }, &mut out);
        assert_eq!(out, [OUT, OUT, OUT, 3.0, 1.0, 3.0, OUT, OUT, OUT]);
    }
}
