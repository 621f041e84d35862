//! Ops on rows and windows, which the schedule fuses and cuts into slices.

use forebay_program::{Binary, Groups, Norm, NormKind, Pairing, Pooling, Rope, Runs, Scoring, Unary};

use crate::probe::{Built, Probe};
use crate::rig::{Step, each, together};

/// Shows ops on rows of `parts` groups of `group` entries.
type Family = fn(&mut Probe, usize, usize) -> Built;

const FAMILIES: [(&str, Family); 7] = [
    ("entries", entries),
    ("moves", moves),
    ("norms", norms),
    ("mixes", mixes),
    ("windows", windows),
    ("a chain", chain),
    ("strands", strands),
];

fn entries(p: &mut Probe, parts: usize, group: usize) -> Built {
    // It reaches the tails of each function.
    let x = p.drawn(parts * group, |random| (2.0 * random.f32() - 1.0).powi(5) * 80.0)?;
    let sigmoid = Unary::Sigmoid { scale: 2.0, bias: 1e-6 };
    let root = Unary::SignedSqrt { floor: 1e-3 };
    for function in [Unary::Scale(0.3), sigmoid, Unary::Silu, Unary::Softplus, Unary::Exp, root] {
        let y = p.map(x, function)?;
        p.show(format!("{function:?}"), y);
    }
    let others = [p.input(parts * group)?.into(), p.constant(group)?.into(), p.input(1)?.into(), x.into()];
    let limits = [0.7, f32::INFINITY].map(|limit| Binary::SwiGlu { limit });
    for (function, other) in
        [limits[0], Binary::AddScaled(0.22), Binary::Mul, limits[1]].into_iter().zip(others)
    {
        let other: forebay_program::Operand = other;
        let y = p.zip(x, other, function)?;
        p.show(format!("{function:?}"), y);
    }
    Ok(())
}

fn moves(p: &mut Probe, parts: usize, group: usize) -> Built {
    let (x, other) = (p.input(parts * group)?, p.input(parts * 4)?);
    let runs = Runs { offset: group / 2, len: group - group / 2, stride: group, count: parts };
    let results =
        [("Copy", p.copy(x, runs)?), ("a repeat", p.repeat(x, 2)?), ("Join", p.join(x, other, parts)?)];
    results.into_iter().for_each(|(name, y)| p.show(name, y));
    let frequencies: Vec<_> = (0..group / 4).map(|index| 0.9f32.powi(index as i32)).collect();
    for (pairing, inverse, lag) in [(Pairing::Adjacent, true, 0), (Pairing::Halves, false, 3)] {
        let (angles, start) = (p.angles(&frequencies, lag)?, if inverse { group - group / 4 * 2 } else { 0 });
        let y = p.rope(x, angles, Rope { head: group, start, pairing, inverse })?;
        p.show(format!("Rope, {pairing:?}"), y);
    }
    Ok(())
}

fn norms(p: &mut Probe, parts: usize, group: usize) -> Built {
    let width = parts * group;
    let (x, other, narrow, wide) = (p.input(width)?, p.input(width)?, p.constant(group)?, p.constant(width)?);
    for (kind, group, weight) in [
        (NormKind::Rms, width, Some(wide)),
        (NormKind::Rms, group, Some(wide)),
        (NormKind::L2, group, None),
        (NormKind::Layer, group, Some(narrow)),
    ] {
        let y = p.norm(x, Norm { kind, group, eps: 1e-6, weight })?;
        p.show(format!("{kind:?} of {group}"), y);
    }
    let y = p.dot(x, other, group)?;
    p.show("Dot", y);
    Ok(())
}

fn mixes(p: &mut Probe, parts: usize, group: usize) -> Built {
    let (x, base, square) = (p.input(parts * group)?, p.input(parts * group)?, p.input(parts * parts)?);
    let (balanced, fixed) = (p.sinkhorn(square, 20, 1e-6)?, p.constant(parts)?);
    let (many, one) = (p.mix(x, balanced, parts, Some(base))?, p.mix(x, fixed, parts, None)?);
    [("Sinkhorn", balanced), ("Mix to many", many), ("Mix to one", one)]
        .into_iter()
        .for_each(|it| p.show(it.0, it.1));
    Ok(())
}

fn windows(p: &mut Probe, _: usize, group: usize) -> Built {
    let (x, gates) = (p.input(2 * group)?, p.input(2 * group)?);
    let (x, gates, bias) = (p.window(x, 9)?, p.window(gates, 8)?, p.constant(4 * 2 * group)?);
    let gated = |overlap| Pooling::Gated { gates, bias, overlap };
    for pooling in [Pooling::Mean, gated(false), gated(true)] {
        let y = p.pool(x, 4, pooling)?;
        p.show(format!("{pooling:?}"), y);
    }
    for dilation in [1, 3] {
        let kernel = p.constant(4 * 2 * group)?;
        let y = p.conv(x, kernel, dilation)?;
        p.show(format!("Conv, dilated by {dilation}"), y);
    }
    p.keep(x)?;
    p.keep(gates)
}

/// Each op reads the last one's result, in columns of its own and of others.
fn chain(p: &mut Probe, parts: usize, group: usize) -> Built {
    let (mut x, weights) = (p.input(parts * group)?, p.input(parts * parts)?);
    for span in [group, parts * group] {
        let normed = p.norm(x, Norm { kind: NormKind::Rms, group: span, eps: 1e-6, weight: None })?;
        let gated = p.map(normed, Unary::Silu)?;
        let last = p.slice(gated, (parts - 1) * group, group)?;
        let product = p.mul(gated, last)?;
        let mixed = p.mix(product, weights, parts, Some(gated))?;
        x = p.add(mixed, x)?;
    }
    p.show("the end", x);
    Ok(())
}

/// Runs of ops in which each column depends on itself or its group, with more operands than one launch fetches.
fn strands(p: &mut Probe, parts: usize, group: usize) -> Built {
    let width = parts * group;
    let (x, other, single, shares) = (p.input(width)?, p.input(width)?, p.input(1)?, p.input(parts)?);
    let (kernel, narrow, wide) = (p.constant(5 * width)?, p.constant(group)?, p.constant(width)?);
    let rms = |group, weight| Norm { kind: NormKind::Rms, group, eps: 1e-6, weight };
    let history = p.window(x, 8)?;
    let y = p.conv(history, kernel, 2)?;
    p.keep(history)?;
    let y = p.map(y, Unary::Silu)?;
    let y = p.norm(y, rms(group, Some(narrow)))?;
    p.show("from a window", y);

    let y = p.mul(other, single)?;
    let y = p.mix(x, shares, parts, None).and_then(|mean| p.mix(mean, shares, 1, Some(y)))?;
    let y = p.norm(y, rms(group, Some(wide)))?;
    let angles = p.angles(&[1.0, 0.1], 0)?;
    let y =
        p.rope(y, angles, Rope { head: group, start: group - 4, pairing: Pairing::Halves, inverse: false })?;
    p.show("from mixes", y);

    let y = p.norm(other, rms(width, Some(wide)))?;
    let y = p.add(y, x).and_then(|y| p.mul(y, narrow)).and_then(|y| p.mul(y, single))?;
    p.show("from a whole norm", y);
    Ok(())
}

fn check(shapes: &[[usize; 2]], steps: &[Step]) {
    let all: Vec<_> =
        shapes.iter().flat_map(|&shape| (0..FAMILIES.len()).map(move |it| (shape, it))).collect();
    each(&all, |&([parts, group], family)| {
        let (name, build) = FAMILIES[family];
        let rig = Probe::rig(format!("{name}, {parts} by {group}"), |p| build(p, parts, group));
        rig.check_in(steps, forebay_device::Precision::Fast);
    });
}

fn check_routers(routers: &[[usize; 3]], steps: &[Step]) {
    each(routers, |&[experts, groups, used]| {
        let rig = Probe::rig(format!("a router of {used} of {experts}"), |p| {
            let (logits, tied) = (p.input(experts)?, p.drawn(experts, |random| random.u8(..3).into())?);
            for (scoring, judged_by) in
                [(Scoring::Softmax, 1), (Scoring::Sigmoid, 2), (Scoring::SqrtSoftplus, 2)]
            {
                let scores = p.score(logits, scoring)?;
                p.show(format!("{scoring:?}"), scores);
                for (name, ranks) in [("scores", scores), ("ties", tied)] {
                    let ids = p.top_k(ranks, used)?;
                    let weights = p.weigh(scores, ids, false, 1.0)?;
                    p.show(format!("{scoring:?}, the best {name}"), weights);
                }
                for (name, ranks) in [("scores", scores), ("ties", tied)] {
                    let best = p.best_groups(ranks, Groups { count: groups, kept: groups / 2, judged_by })?;
                    let ids = p.top_k(best, used)?;
                    let weights = p.weigh(scores, ids, judged_by == 2, 2.5)?;
                    p.show(format!("{scoring:?}, chosen by {name}"), weights);
                }
            }
            Ok(())
        });
        rig.check_in(steps, forebay_device::Precision::Fast);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_light_ops() {
    check(&[[3, 37], [4, 8], [3, 700], [5, 411]], &together(&[[1, 0], [2, 11], [1, 1], [5, 1]]));
    // Groups that decode sums in registers: within a warp, across warps, and with four columns in a thread.
    check(&[[3, 32], [3, 352], [2, 1056]], &together(&[[1, 0], [9, 2], [1, 1]]));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_routers() {
    check_routers(&[[15, 5, 3], [256, 8, 6], [1030, 2, 10]], &together(&[[1, 0], [2, 3], [1, 1]]));
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_light_ops() {
    let steps = together(&[[1, 0], [2, 11], [1, 1], [40, 1], [1, 0]]);
    check(&[[4, 4096], [4, 2560], [64, 512], [3, 7001]], &steps);
    check(&[[4, 320]], &together(&[[300, 1], [1, 1]]));
    check(&[[4, 4096], [48, 128], [3, 700]], &together(&[[3; 40], [1; 40], [1; 40]]));
    check_routers(&[[160, 8, 6], [256, 8, 8], [512, 2, 10]], &together(&[[1, 0], [300, 3], [1, 1]]));
}
