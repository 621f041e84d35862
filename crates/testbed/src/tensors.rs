//! Declaring a model's tensors once, for all layouts and sizes.

use std::collections::HashMap;
use std::rc::Rc;

use forebay_format::{Format, Scale};

use crate::bytes::Bytes;
use crate::random;
use crate::rng::Rng;
use crate::size::Size;

/// The rows and columns of a pool, from which matrices of real width take their bytes.
const POOL: [usize; 2] = [512, 8192];

pub(crate) struct Tensor {
    /// The name in safetensors. Of a GGUF tensor it tells the origin: `*` stands for the index of a
    /// stacked expert or table part, tensors with one origin are its rows in order, and `A|N|B` is N rows
    /// of A followed by B.
    pub name: String,
    pub gguf_name: String,
    pub kind: Kind,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub data: Bytes,
    pub scales: Bytes,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// A whole matrix, whose shape counts weights.
    Whole(Format),
    /// One of several safetensors entries that make up a matrix, with its `dtype`.
    Part(&'static str),
}

/// A name in safetensors and one in GGUF.
pub(crate) type Names<'a> = [&'a str; 2];

/// Tensors with random values, in the order of their declaration.
///
/// At real width every gain is 1 and vectors stay near their means, so that only the skew shapes the routing.
pub(crate) struct Tensors {
    pub rng: Rng,
    pub size: Size,
    pub list: Vec<Tensor>,
    prefixes: [String; 2],
    /// Data and scales, by format and deviation.
    pools: HashMap<(Format, u32), [Rc<[u8]>; 2]>,
}

impl Tensors {
    pub fn new(seed: u64, size: Size) -> Self {
        Self {
            rng: Rng::new(seed),
            size,
            list: Vec::new(),
            prefixes: Default::default(),
            pools: HashMap::new(),
        }
    }

    /// Declares tensors whose names share a prefix.
    pub fn under(&mut self, prefixes: Names, declare: impl FnOnce(&mut Self)) {
        let outer = self.prefixes.clone();
        self.prefixes = self.full(prefixes);
        declare(self);
        self.prefixes = outer;
    }

    /// A matrix that multiplies the size of its input by about `gain`.
    pub fn matrix(&mut self, names: Names, format: Format, shape: &[usize], gain: f32) {
        let (data, scales) = self.random(format, shape, self.deviation(shape, gain));
        self.push(names, Kind::Whole(format), shape, data, scales);
    }

    /// A GGUF matrix that merges two: `first`, which has `rows` rows, and the one in `names`.
    pub fn merged(
        &mut self,
        (first, rows): (&str, usize),
        names: Names,
        format: Format,
        shape: &[usize],
        gain: f32,
    ) {
        let origin = format!("{first}|{rows}|{}{}", self.prefixes[0], names[0]);
        self.matrix([&origin, names[1]], format, shape, gain);
    }

    /// Rows to look up, whose values have a deviation of 1.
    pub fn table(&mut self, names: Names, format: Format, shape: &[usize]) {
        let (data, scales) = self.random(format, shape, 1.0);
        self.push(names, Kind::Whole(format), shape, data, scales);
    }

    pub fn router(&mut self, names: Names, format: Format, [experts, cols]: [usize; 2], gain: f32) {
        let Size::Real(options) = self.size else {
            return self.matrix(names, format, &[experts, cols], gain);
        };
        let seed = self.rng.next();
        let data = Bytes::lazy(experts * format.row_bytes(cols), move |out| {
            let mut rng = Rng::new(seed);
            (0..experts).try_for_each(|_| {
                let deviation = (options.skew * rng.normal()).exp() / (cols as f32).sqrt();
                out.write_all(&random::matrix(format, 1, cols, deviation, &mut rng).0)
            })
        });
        self.push(names, Kind::Whole(format), &[experts, cols], data, Vec::new().into());
    }

    /// The four entries that NVIDIA's Model Optimizer writes for a module.
    pub fn nvfp4(&mut self, module: &str, [rows, cols]: [usize; 2], gain: f32) {
        let deviation = self.deviation(&[cols], gain);
        let (codes, scales) = self.random(Format::Nvfp4, &[rows, cols], deviation);
        let factor = random::factor(Format::Nvfp4, deviation, &mut self.rng);
        self.part(&format!("{module}.weight"), "U8", &[rows, cols / 2], codes);
        self.part(&format!("{module}.weight_scale"), "F8_E4M3", &[rows, cols / 16], scales);
        self.part(&format!("{module}.weight_scale_2"), "F32", &[], factor.into());
        self.floats([&format!("{module}.input_scale"), ""], Format::F32, &[], 0.03, 0.0);
    }

    /// E4M3 values with a deviation of about 100, whose scale is declared apart.
    pub fn bare_fp8(&mut self, name: &str, shape: &[usize]) {
        let codes = self.random(Format::Fp8Whole(Scale::Bf16), shape, 1.0).0;
        self.part(name, "F8_E4M3", shape, codes);
    }

    pub fn floats(&mut self, names: Names, format: Format, shape: &[usize], mean: f32, deviation: f32) {
        let deviation = self.size.pick(deviation, deviation / 10.0);
        let values = (0..shape.iter().product()).map(|_| mean + deviation * self.rng.normal());
        let data = random::floats(format, values);
        self.push(names, Kind::Whole(format), shape, data.into(), Vec::new().into());
    }

    /// The weights of a norm, far enough from 1 to matter.
    pub fn norm(&mut self, names: Names, format: Format, width: usize) {
        self.floats(names, format, &[width], 1.0, 0.25);
    }

    pub fn integers(&mut self, names: Names, format: Format, shape: &[usize], values: &[i64]) {
        let data = random::integers(format, values.iter().copied());
        self.push(names, Kind::Whole(format), shape, data.into(), Vec::new().into());
    }

    fn deviation(&self, shape: &[usize], gain: f32) -> f32 {
        self.size.pick(gain, 1.0) / (*shape.last().expect("a dimension") as f32).sqrt()
    }

    fn random(&mut self, format: Format, shape: &[usize], deviation: f32) -> (Bytes, Bytes) {
        let (&cols, outer) = shape.split_last().expect("a dimension");
        let rows = outer.iter().product();
        if let Size::Tiny = self.size {
            let (data, scales) = random::matrix(format, rows, cols, deviation, &mut self.rng);
            return (data.into(), scales.into());
        }
        assert!(cols.is_multiple_of(format.unit().0), "a {format} row cannot have {cols} weights");
        let pool = self.pools.entry((format, deviation.to_bits())).or_insert_with(|| {
            let (data, scales) = random::matrix(format, POOL[0], POOL[1], deviation, &mut self.rng);
            [data.into(), scales.into()]
        });
        let [data, scales] = pool.clone();
        let data = Bytes::pieces(data, format.unit().1, rows * format.row_bytes(cols), self.rng.next());
        let scales = format.scale_plane().map_or(Vec::new().into(), |plane| {
            let len = rows.div_ceil(plane.tile_rows) * plane.row_bytes(cols);
            Bytes::pieces(scales, plane.scale.bytes(), len, self.rng.next())
        });
        (data, scales)
    }

    fn full(&self, names: Names) -> [String; 2] {
        [0, 1].map(|i| self.prefixes[i].clone() + names[i])
    }

    fn part(&mut self, name: &str, dtype: &'static str, shape: &[usize], data: Bytes) {
        self.push([name, ""], Kind::Part(dtype), shape, data, Vec::new().into());
    }

    fn push(&mut self, names: Names, kind: Kind, shape: &[usize], data: Bytes, scales: Bytes) {
        let [name, gguf_name] = self.full(names);
        self.list.push(Tensor { name, gguf_name, kind, shape: shape.to_vec(), data, scales });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::RealWidth;

    fn real(skew: f32) -> Tensors {
        Tensors::new(0, Size::Real(RealWidth { skew, ..RealWidth::default() }))
    }

    fn written(bytes: &Bytes) -> Vec<u8> {
        let mut out = Vec::new();
        bytes.write(&mut out).unwrap();
        assert_eq!(out.len(), bytes.len);
        out
    }

    #[test]
    fn pooled_matrices_are_whole_blocks_and_differ() {
        let mut t = real(0.0);
        t.matrix(["", ""], Format::Mxfp4, &[3, 512, 4096], 1.0);
        let data = written(&t.list[0].data);
        assert_eq!(data.chunks(512 * 4096 / 32 * 17).collect::<HashSet<_>>().len(), 3);
        // A block cut at a wrong place would have random codes for its exponent.
        assert!(data.chunks(17).all(|block| (118..=121).contains(&block[0])));

        t.matrix(["", ""], Format::Fp8(Scale::F32), &[576, 7168], 1.0);
        let scales = written(&t.list[1].scales);
        assert_eq!(scales.len(), 5 * 56 * 4);
        assert!(scales.as_chunks().0.iter().all(|&scale| (5e-5..2e-4).contains(&f32::from_le_bytes(scale))));
    }

    #[test]
    fn skew_is_the_spread_of_the_router_rows_lengths() {
        for skew in [0.0, 0.5] {
            let mut t = real(skew);
            t.router(["", ""], Format::F32, [256, 1024], 2.0);
            let data = written(&t.list[0].data);
            let square = |row: &[[u8; 4]]| row.iter().map(|&x| f32::from_le_bytes(x).powi(2)).sum::<f32>();
            let logarithms = data.as_chunks().0.chunks(1024).map(|row| square(row).sqrt().ln());
            let spread = (logarithms.map(|x| x * x).sum::<f32>() / 256.0).sqrt();
            assert!((spread - skew).abs() < 0.06, "{spread} for {skew}");
        }
    }
}
