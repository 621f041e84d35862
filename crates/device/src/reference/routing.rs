//! The choice of experts.

use std::cmp::Ordering;

use forebay_program::Scoring;

use super::math::{softmax, softplus};
use super::rows::each;

/// [`Op::Score`](forebay_program::Op::Score).
#[inline(always)]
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
}
