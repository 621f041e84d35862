//! How large a model is written.

/// What may differ from the published model in a checkpoint of real width.
#[derive(Clone, Copy, Debug, Default)]
pub struct RealWidth {
    /// The depth, if not the published one.
    pub layers: Option<usize>,
    /// The routed experts of a layer, if not the published number.
    pub experts: Option<usize>,
    /// The deviation of the logarithm of a router row's length. Longer rows win more often: 0 routes
    /// uniformly, which is the worst case for a cache.
    pub skew: f32,
}

#[derive(Clone, Copy)]
pub(crate) enum Size {
    Tiny,
    Real(RealWidth),
}

impl Size {
    pub fn pick<T>(self, tiny: T, real: T) -> T {
        match self {
            Self::Tiny => tiny,
            Self::Real(_) => real,
        }
    }

    /// Applies the options to a model's layers and experts, of which a token needs `used`.
    pub fn adjust(self, layers: &mut usize, experts: &mut usize, used: usize) {
        if let Self::Real(options) = self {
            *layers = options.layers.unwrap_or(*layers);
            *experts = options.experts.unwrap_or(*experts);
        }
        assert!(*layers >= 2, "a model needs at least 2 layers");
        assert!(*experts >= used, "this model needs at least {used} experts");
    }
}
