//! The sampler against a plain implementation that sorts.

use forebay_sampling::{Error, Sampler, Settings};

fn sampler(temperature: f32, top_k: usize, top_p: f32, min_p: f32) -> Sampler {
    Sampler::new(Settings { temperature, top_k, top_p, min_p, seed: 7 }).unwrap()
}

fn expected(logits: &[f32], settings: Settings) -> Vec<f64> {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
    if settings.top_k > 0 {
        ids.truncate(settings.top_k);
    }
    let weight = |id: usize| (f64::from(logits[id] - logits[ids[0]]) / f64::from(settings.temperature)).exp();
    let total: f64 = ids.iter().map(|&id| weight(id)).sum();
    let (mut kept, mut held) = (vec![0.0; logits.len()], 0.0);
    for &id in ids.iter().take_while(|&&id| weight(id) >= f64::from(settings.min_p)) {
        kept[id] = weight(id);
        held += weight(id);
        if held >= total * f64::from(settings.top_p) {
            break;
        }
    }
    kept.iter().map(|weight| weight / held).collect()
}

#[test]
fn frequencies_follow_the_filtered_distribution() {
    const DRAWS: usize = 3000;
    let mut rng = fastrand::Rng::with_seed(1);
    for case in 0..48 {
        // Few distinct values make ties at every cut; 150 logits make top-k prune as it goes.
        let len = [5, 23, 150][case % 3];
        let mut logits: Vec<f32> = (0..len).map(|_| f32::from(rng.i8(-12..12)) * 0.37).collect();
        logits[rng.usize(..len)] = f32::NEG_INFINITY;
        let settings = Settings {
            temperature: [0.5, 1.0, 3.0][rng.usize(..3)],
            top_k: [0, 1, 3, 11, 1000][rng.usize(..5)],
            top_p: [1.0, 0.93, 0.57, 0.0][rng.usize(..4)],
            min_p: [0.0, 0.0, 0.2, 1.0][rng.usize(..4)],
            seed: case as u64,
        };
        let mut sampler = Sampler::new(settings).unwrap();
        let mut counts = vec![0.0; len];
        for position in 0..DRAWS {
            counts[sampler.sample(&logits, position).unwrap() as usize] += 1.0;
        }
        for (id, p) in expected(&logits, settings).into_iter().enumerate() {
            let mean = p * DRAWS as f64;
            let slack = if p == 0.0 { 0.0 } else { 4.5 * (mean * (1.0 - p)).sqrt() + 2.0 };
            assert!((counts[id] - mean).abs() <= slack, "{settings:?}, id {id}: {} for {mean}", counts[id]);
        }
    }
}

#[test]
fn ties_go_to_the_lowest_id() {
    let mut logits = vec![-1.0; 500];
    (logits[130], logits[131], logits[499]) = (-0.0, 0.0, 0.0);
    for mut sampler in [sampler(0.0, 0, 1.0, 0.0), sampler(1.0, 1, 1.0, 0.0), sampler(1.0, 0, 0.0, 0.0)] {
        assert!((0..20).all(|position| sampler.sample(&logits, position).unwrap() == 130));
    }
}

#[test]
fn top_p_stops_where_the_share_is_reached() {
    let mut sampler = sampler(1.0, 0, 0.5, 0.0);
    assert_eq!((0..200).map(|position| sampler.sample(&[0.0; 8], position).unwrap()).max(), Some(3));
}

#[test]
fn a_draw_depends_only_on_seed_and_position() {
    let run = |seed, positions: &mut dyn Iterator<Item = usize>| -> Vec<u32> {
        let mut sampler = Sampler::new(Settings { seed, ..Settings::default() }).unwrap();
        positions.map(|position| sampler.sample(&[0.0; 64], position).unwrap()).collect()
    };
    let forward = run(3, &mut (0..640));
    assert!(run(3, &mut (0..640).rev()).iter().rev().eq(&forward));
    for positions in [0..640, 1..641] {
        for seed in [2, 4] {
            let same = run(seed, &mut positions.clone()).iter().zip(&forward).filter(|(a, b)| a == b).count();
            assert!(same < 30, "seed {seed} repeats {same} of seed 3's draws");
        }
    }
}

#[test]
fn extreme_values_still_give_a_possible_token() {
    let logits = [f32::MIN, f32::NEG_INFINITY, f32::MAX, 0.0];
    for position in 0..50 {
        assert_eq!(sampler(1e-45, 0, 0.9, 0.0).sample(&logits, position).unwrap(), 2);
        assert_ne!(sampler(f32::MAX, 3, 0.999, 0.0).sample(&logits, position).unwrap(), 1);
    }
}

#[test]
fn bad_logits_are_errors() {
    for mut sampler in [sampler(0.0, 0, 1.0, 0.0), sampler(1.0, 2, 0.9, 0.1)] {
        for (at, value) in [(0, f32::NAN), (17, f32::INFINITY), (34, -f32::NAN)] {
            let mut logits = [1.0; 35];
            logits[at] = value;
            assert!(matches!(sampler.sample(&logits, 0), Err(Error::BadLogit { id, .. }) if id == at));
        }
        assert!(matches!(sampler.sample(&[f32::NEG_INFINITY; 3], 0), Err(Error::NoCandidate)));
        assert!(matches!(sampler.sample(&[], 0), Err(Error::Vocabulary(0))));
    }
}

#[test]
fn bad_settings_are_named_with_their_range() {
    let good = Settings::default();
    for (settings, message) in [
        (Settings { temperature: -1.0, ..good }, "temperature must be a finite number from 0 up, not -1"),
        (
            Settings { temperature: f32::INFINITY, ..good },
            "temperature must be a finite number from 0 up, not inf",
        ),
        (Settings { top_p: 1.5, ..good }, "top_p must be from 0 to 1, not 1.5"),
        (Settings { min_p: f32::NAN, ..good }, "min_p must be from 0 to 1, not NaN"),
    ] {
        assert_eq!(Sampler::new(settings).unwrap_err().to_string(), message);
    }
}
