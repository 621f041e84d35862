//! Seeded random GGUF files, whole and damaged.

use fastrand::Rng;
use forebay_checkpoint::Error;
use forebay_format::Format;
use serde_json::{Map, Value, json};

use crate::gguf_writer::{ARRAY, Gguf, U32, array, keys, open_bytes, string};

/// Each type's id, and the weights and bytes in its block.
const TYPES: [(u32, Format, usize, usize); 25] = [
    (0, Format::F32, 1, 4),
    (1, Format::F16, 1, 2),
    (6, Format::Q5_0, 32, 22),
    (8, Format::Q8_0, 32, 34),
    (12, Format::Q4K, 256, 144),
    (13, Format::Q5K, 256, 176),
    (14, Format::Q6K, 256, 210),
    (26, Format::I32, 1, 4),
    (27, Format::I64, 1, 8),
    (30, Format::Bf16, 1, 2),
    (39, Format::Mxfp4, 32, 17),
    (2, Format::Q4_0, 32, 18),
    (3, Format::Q4_1, 32, 20),
    (7, Format::Q5_1, 32, 24),
    (20, Format::Iq4Nl, 32, 18),
    (10, Format::Q2K, 256, 84),
    (11, Format::Q3K, 256, 110),
    (23, Format::Iq4Xs, 256, 136),
    (19, Format::Iq1S, 256, 50),
    (29, Format::Iq1M, 256, 56),
    (16, Format::Iq2Xxs, 256, 66),
    (17, Format::Iq2Xs, 256, 74),
    (22, Format::Iq2S, 256, 82),
    (18, Format::Iq3Xxs, 256, 98),
    (21, Format::Iq3S, 256, 110),
];

struct Sample {
    file: Gguf,
    keys: Map<String, Value>,
    tensors: Vec<(String, Format, Vec<usize>, Vec<u8>)>,
}

fn text(rng: &mut Rng) -> String {
    (0..rng.usize(..6)).map(|_| rng.char(..)).collect()
}

fn value(rng: &mut Rng, kind: u32, depth: u32) -> (Vec<u8>, Value) {
    macro_rules! number {
        ($number:expr) => {{
            let number = $number;
            (number.to_le_bytes().to_vec(), json!(number))
        }};
    }
    match kind {
        0 => number!(rng.u8(..)),
        1 => number!(rng.i8(..)),
        2 => number!(rng.u16(..)),
        3 => number!(rng.i16(..)),
        4 => number!(rng.u32(..)),
        5 => number!(rng.i32(..)),
        6 => number!(rng.f32() - 0.5),
        7 => {
            let flag = rng.bool();
            (vec![flag.into()], json!(flag))
        }
        8 => {
            let text = text(rng);
            (string(&text), json!(text))
        }
        ARRAY => {
            let kind = if depth < 3 { rng.u32(..13) } else { rng.u32(..ARRAY) };
            let (bytes, items): (Vec<_>, Vec<_>) =
                (0..rng.usize(..4)).map(|_| value(rng, kind, depth + 1)).unzip();
            (array(kind, items.len() as u64, &bytes.concat()), json!(items))
        }
        10 => number!(rng.u64(..)),
        11 => number!(rng.i64(..)),
        _ => number!(rng.f64() * 1e300),
    }
}

fn sample(rng: &mut Rng) -> Sample {
    let mut file = Gguf { version: rng.u32(2..=3), ..Gguf::new() };
    let (mut keys, mut tensors) = (Map::new(), Vec::new());
    if rng.bool() {
        let alignment = 1_u32 << rng.u32(..8);
        file.alignment = alignment as usize;
        file = file.key("general.alignment", U32, &alignment.to_le_bytes());
        keys.insert("general.alignment".into(), json!(alignment));
    }
    for index in 0..rng.usize(..8) {
        let (key, kind) = (format!("{index}.{}", text(rng)), rng.u32(..16));
        let kind = if kind < 13 { kind } else { ARRAY };
        let (bytes, value) = value(rng, kind, 1);
        file = file.key(&key, kind, &bytes);
        keys.insert(key, value);
    }
    for index in 0..rng.usize(..5) {
        let (id, format, weights, bytes) = TYPES[rng.usize(..TYPES.len())];
        let mut shape: Vec<_> = (0..rng.usize(1..=4)).map(|_| rng.usize(1..=3)).collect();
        let data: Vec<_> = (0..shape.iter().product::<usize>() * bytes).map(|_| rng.u8(..)).collect();
        *shape.last_mut().unwrap() *= weights;
        let name = format!("{index}.{}", text(rng));
        file =
            file.tensor(&name, &shape.iter().rev().map(|&size| size as u64).collect::<Vec<_>>(), id, &data);
        tensors.push((name, format, shape, data));
    }
    rng.shuffle(&mut file.entries);
    Sample { file, keys, tensors }
}

#[test]
fn valid_files_round_trip() {
    for seed in 0..300 {
        let sample = sample(&mut Rng::with_seed(seed));
        let bytes = sample.file.bytes();
        let checkpoint = open_bytes(&bytes).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(keys(&checkpoint), &sample.keys, "seed {seed}");
        for (name, format, shape, data) in &sample.tensors {
            let matrix = checkpoint.matrix(name).unwrap();
            assert_eq!(checkpoint.shape(name), Some(&shape[..]), "seed {seed}");
            assert_eq!((matrix.format, Some(&matrix.cols)), (*format, shape.last()), "seed {seed}");
            assert_eq!(matrix.rows * matrix.cols, shape.iter().product::<usize>(), "seed {seed}");
            assert_eq!(&bytes[matrix.data.offset as usize..][..matrix.data.len], data, "seed {seed}");
        }
    }
}

#[test]
fn every_truncation_is_reported_as_one() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let file = sample(&mut rng).file;
        let bytes = file.bytes();
        for len in (0..file.header().len()).chain([rng.usize(..bytes.len()), bytes.len() - 1]) {
            match open_bytes(&bytes[..len]) {
                Err(Error::CutShort { expected, actual, .. }) => {
                    assert_eq!(actual, len as u64);
                    assert!(actual < expected && expected <= bytes.len() as u64, "seed {seed}, {len} bytes");
                }
                other => panic!("seed {seed}, {len} bytes: {other:?}"),
            }
        }
    }
}

#[test]
fn a_mutated_header_is_refused_or_stays_inside_the_file() {
    let (mut opened, mut refused) = (0, 0);
    for seed in 0..5000 {
        let mut rng = Rng::with_seed(seed);
        let sample = sample(&mut rng);
        let (header, mut bytes) = (sample.file.header().len(), sample.file.bytes());
        for _ in 0..rng.usize(1..=3) {
            let at = rng.usize(4..header);
            match rng.u8(..3) {
                0 => bytes[at] ^= 1 << rng.u8(..8),
                1 => bytes[at] = rng.u8(..),
                _ => bytes[at..header.min(at + 8)].fill(if rng.bool() { 0xff } else { 0 }),
            }
        }
        let Ok(checkpoint) = open_bytes(&bytes) else {
            refused += 1;
            continue;
        };
        opened += 1;
        let mut matrices: Vec<_> =
            sample.tensors.iter().filter_map(|t| checkpoint.matrix(&t.0).ok()).collect();
        matrices.sort_by_key(|matrix| matrix.data.offset);
        let mut end = 0;
        for matrix in matrices {
            assert!(matrix.data.offset >= end, "seed {seed}");
            assert_eq!(matrix.data.len, matrix.rows * matrix.format.row_bytes(matrix.cols), "seed {seed}");
            end = matrix.data.offset + matrix.data.len as u64;
        }
        assert!(end <= bytes.len() as u64, "seed {seed}");
    }
    assert!(opened > 100 && refused > 100, "{opened} opened, {refused} refused");
}
