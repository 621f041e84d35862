//! Masks, biases, penalties and logprobs against their definitions.

use forebay_sampling::{Adjustments, Error, Logprobs, Sampler, Scratch, Settings};

fn greedy() -> Sampler {
    Sampler::new(Settings { temperature: 0.0, ..Settings::default() }).unwrap()
}

#[test]
fn adjusting_equals_sampling_from_logits_changed_by_the_definitions() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut scratch = Scratch::default();
    for case in 0..200 {
        let len = [6, 40, 300][case % 3];
        let prompt: Vec<u32> = (0..len / 2).map(|_| rng.u32(..len)).collect();
        let adjustments = Adjustments {
            bias: (0..rng.u32(..3)).map(|id| (2 * id, 8.0 * rng.f32() - 4.0)).collect(),
            repetition: [1.0, 1.7, 0.6][rng.usize(..3)],
            frequency: [0.0, 0.8, -0.3][rng.usize(..3)],
            presence: [0.0, 1.5, -1.0][rng.usize(..3)],
        };
        let settings =
            Settings { temperature: [0.0, 0.8][case % 2], seed: rng.u64(..), ..Settings::default() };
        let mut plain = Sampler::new(settings).unwrap();
        let mut sampler = plain.clone().adjusted(adjustments.clone(), &prompt).unwrap();
        let mut reply = Vec::new();
        for position in 0..40 {
            let logits: Vec<f32> = (0..len).map(|_| 6.0 * rng.f32() - 3.0).collect();
            let mask: Option<Vec<u32>> =
                rng.bool().then(|| (0..rng.usize(1..12)).map(|_| rng.u32(..) | 2).collect());
            let change = |(id, mut logit): (u32, f32)| {
                let times = reply.iter().filter(|&&token| token == id).count();
                logit += adjustments.bias.iter().find(|bias| bias.0 == id).map_or(0.0, |bias| bias.1);
                if times > 0 || prompt.contains(&id) {
                    let penalty = adjustments.repetition;
                    logit = if logit > 0.0 { logit / penalty } else { logit * penalty };
                }
                logit -= adjustments.frequency * times as f32;
                logit -= adjustments.presence * times.min(1) as f32;
                let word = mask.as_ref().map_or(!0, |mask| *mask.get(id as usize / 32).unwrap_or(&0));
                if word >> (id % 32) & 1 == 1 { logit } else { f32::NEG_INFINITY }
            };
            let changed: Vec<f32> = (0..).zip(logits.clone()).map(change).collect();
            let token = sampler.sample(&logits, mask.as_deref(), position, &mut scratch).unwrap();
            assert_eq!(token, plain.sample(&changed, None, position, &mut scratch).unwrap(), "case {case}");
            reply.push(token);
        }
    }
}

#[test]
fn no_adjustment_hides_a_fault_or_makes_one() {
    let scratch = &mut Scratch::default();
    for bad in [f32::NAN, f32::INFINITY] {
        let result = greedy().sample(&[0.0, bad], Some(&[1]), 0, scratch);
        assert!(matches!(result, Err(Error::BadLogit { id: 1, .. })));
    }
    assert!(matches!(greedy().sample(&[0.0; 3], Some(&[8]), 0, scratch), Err(Error::NoCandidate)));

    let extreme =
        Adjustments { bias: vec![(0, f32::MAX), (9, 1.0)], repetition: 1e-37, ..Default::default() };
    let mut sampler = greedy().adjusted(extreme, &[0, 1]).unwrap();
    assert_eq!(sampler.sample(&[f32::NEG_INFINITY, 1e9, 1e10], None, 0, scratch).unwrap(), 1);

    let error = greedy().adjusted(Adjustments { repetition: 0.0, ..Default::default() }, &[]).unwrap_err();
    assert_eq!(error.to_string(), "repetition_penalty must be a finite number above 0, not 0");
    let error = greedy().adjusted(Adjustments { presence: f32::NAN, ..Default::default() }, &[]).unwrap_err();
    assert_eq!(error.to_string(), "presence_penalty must be a finite number, not NaN");
}

#[test]
fn logprobs_are_the_log_softmax() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut scratch, mut digest) = (Scratch::default(), 0u64);
    for (len, step) in [(1, 1.0), (7, 0.3), (300, 0.01), (5000, 0.1), (49_155, 0.25)] {
        let logits: Vec<f32> = (0..len).map(|_| f32::from(rng.i8(..)) * step).collect();
        let ln_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let token = rng.u32(..len);
        let Logprobs { chosen, top } = Logprobs::of(&logits, token, 20, &mut scratch).unwrap();

        let mut ids: Vec<u32> = (0..len).collect();
        ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        assert!(top.iter().map(|(id, _)| id).eq(ids.iter().take(20)));
        for (id, logprob) in top.into_iter().chain([(token, chosen)]) {
            let exact = f64::from(logits[id as usize]) - ln_total;
            assert!((f64::from(logprob) - exact).abs() < 2e-7 * (1.0 - exact), "{logprob} for {exact}");
            digest = digest.wrapping_mul(1_000_003).wrapping_add(logprob.to_bits().into());
        }
    }
    assert_eq!(digest, 8_768_077_252_279_998_925, "the bits must be the same on every machine");
}

#[test]
fn logprobs_are_finite() {
    let logits = [f32::MIN, f32::NEG_INFINITY, f32::MAX];
    let logprobs = Logprobs::of(&logits, 0, 5, &mut Scratch::default()).unwrap();
    assert_eq!(logprobs, Logprobs { chosen: f32::MIN, top: vec![(2, 0.0), (0, f32::MIN)] });
}
