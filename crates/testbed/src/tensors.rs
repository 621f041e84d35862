//! Declaring a model's tensors once, for all layouts.

use forebay_format::Format;

use crate::random;
use crate::rng::Rng;

pub(crate) struct Tensor {
    /// The name in safetensors. Of a GGUF tensor it tells the origin: `*` stands for the index of a
    /// stacked expert, and tensors with one origin are its halves.
    pub name: String,
    pub gguf_name: String,
    pub format: Format,
    /// In weights, outermost first.
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
    pub scales: Vec<u8>,
}

/// A name in safetensors and one in GGUF.
pub(crate) type Names<'a> = [&'a str; 2];

/// Tensors with random values, in the order of their declaration.
pub(crate) struct Tensors {
    pub rng: Rng,
    pub list: Vec<Tensor>,
    prefixes: [String; 2],
}

impl Tensors {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::new(seed), list: Vec::new(), prefixes: Default::default() }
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
        let (&cols, outer) = shape.split_last().expect("a dimension");
        let deviation = gain / (cols as f32).sqrt();
        let (data, scales) = random::matrix(format, outer.iter().product(), cols, deviation, &mut self.rng);
        self.push(names, format, shape, data, scales);
    }

    pub fn floats(&mut self, names: Names, format: Format, shape: &[usize], mean: f32, deviation: f32) {
        let values = (0..shape.iter().product()).map(|_| mean + deviation * self.rng.normal());
        let data = random::floats(format, values);
        self.push(names, format, shape, data, Vec::new());
    }

    /// The weights of a norm, far enough from 1 to matter.
    pub fn norm(&mut self, names: Names, format: Format, width: usize) {
        self.floats(names, format, &[width], 1.0, 0.25);
    }

    pub fn integers(&mut self, names: Names, format: Format, shape: &[usize], values: &[i64]) {
        self.push(names, format, shape, random::integers(format, values.iter().copied()), Vec::new());
    }

    fn full(&self, names: Names) -> [String; 2] {
        [0, 1].map(|i| self.prefixes[i].clone() + names[i])
    }

    fn push(&mut self, names: Names, format: Format, shape: &[usize], data: Vec<u8>, scales: Vec<u8>) {
        let [name, gguf_name] = self.full(names);
        self.list.push(Tensor { name, gguf_name, format, shape: shape.to_vec(), data, scales });
    }
}
