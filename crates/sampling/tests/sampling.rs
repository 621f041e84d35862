//! The sampler against a plain implementation that sorts.

use forebay_sampling::{Error, Preferences, Sampler, Scratch, Settings};

fn sample(sampler: &mut Sampler, logits: &[f32], position: usize) -> Result<u32, Error> {
    sampler.sample(logits, None, position, &mut Scratch::default())
}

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
            counts[sample(&mut sampler, &logits, position).unwrap() as usize] += 1.0;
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
        assert!((0..20).all(|position| sample(&mut sampler, &logits, position).unwrap() == 130));
    }
}

#[test]
fn top_p_stops_where_the_share_is_reached() {
    let mut sampler = sampler(1.0, 0, 0.5, 0.0);
    assert_eq!((0..200).map(|position| sample(&mut sampler, &[0.0; 8], position).unwrap()).max(), Some(3));
}

#[test]
fn a_draw_depends_only_on_seed_and_position() {
    let run = |seed, positions: &mut dyn Iterator<Item = usize>| -> Vec<u32> {
        let mut sampler = Sampler::new(Settings { seed, ..Settings::default() }).unwrap();
        positions.map(|position| sample(&mut sampler, &[0.0; 64], position).unwrap()).collect()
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
        assert_eq!(sample(&mut sampler(1e-45, 0, 0.9, 0.0), &logits, position).unwrap(), 2);
        assert_ne!(sample(&mut sampler(f32::MAX, 3, 0.999, 0.0), &logits, position).unwrap(), 1);
    }
}

#[test]
fn bad_logits_are_errors() {
    for mut sampler in [sampler(0.0, 0, 1.0, 0.0), sampler(1.0, 2, 0.9, 0.1)] {
        for (at, value) in [(0, f32::NAN), (17, f32::INFINITY), (34, -f32::NAN)] {
            let mut logits = [1.0; 35];
            logits[at] = value;
            assert!(matches!(sample(&mut sampler, &logits, 0), Err(Error::BadLogit { id, .. }) if id == at));
        }
        assert!(matches!(sample(&mut sampler, &[f32::NEG_INFINITY; 3], 0), Err(Error::NoCandidate)));
        assert!(matches!(sample(&mut sampler, &[], 0), Err(Error::Vocabulary(0))));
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

/// SplitMix64, as its authors define it.
fn splitmix(seed: u64, index: u64) -> u64 {
    let z = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// Seeds that users have noted must keep giving the same replies.
#[test]
fn each_draw_falls_where_the_generator_and_the_distribution_put_it() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut scratch = Scratch::default();
    for case in 0..300 {
        let spread = [0.5, 6.0, 40.0][case % 3];
        let logits: Vec<f32> = (0..rng.usize(1..1500)).map(|_| spread * rng.f32().powi(9)).collect();
        let settings = Settings {
            temperature: [0.3, 1.0, 2.0][rng.usize(..3)],
            top_k: [0, 0, 0, 20, 700][rng.usize(..5)],
            top_p: [1.0, 1.0, 0.999, 0.8][rng.usize(..4)],
            min_p: [0.0, 0.0, 0.05, 1e-4][rng.usize(..4)],
            seed: rng.u64(..),
        };
        let (first, shares) = (Sampler::new(settings).unwrap(), expected(&logits, settings));
        for (choice, position) in [(0, 0), (0, 1), (0, 70_000), (1, 1), (5, 9)] {
            let mut sampler = if choice == 0 { first.clone() } else { first.for_choice(choice as usize) };
            let id = sampler.sample(&logits, None, position as usize, &mut scratch).unwrap() as usize;
            let draw = splitmix(splitmix(settings.seed, choice), position) as f64 / 2f64.powi(64);
            let below: f64 = shares[..id].iter().sum();
            assert!((below - 1e-6..below + shares[id] + 1e-6).contains(&draw), "case {case}: {settings:?}");
        }
    }
}

#[test]
fn the_user_outranks_the_publisher_who_outranks_the_fallback() {
    let (none, seed) = (Preferences::default(), Some(3));
    let fallback = Settings { temperature: 0.7, top_k: 0, top_p: 1.0, min_p: 0.05, seed: 3 };
    assert_eq!(Settings::merge(none, none, seed), fallback);
    let user = Preferences { top_k: Some(5), ..none };
    assert_eq!(Settings::merge(user, none, seed), Settings { top_k: 5, ..fallback });
    let publisher = Preferences { top_k: Some(20), top_p: Some(0.9), ..none };
    let merged = Settings { temperature: 1.0, top_k: 5, top_p: 0.9, min_p: 0.0, seed: 3 };
    assert_eq!(Settings::merge(user, publisher, seed), merged);
}
