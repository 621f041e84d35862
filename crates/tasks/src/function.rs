//! The functions that kernels apply entry by entry.

use forebay_program::{Binary, Op, Scoring, Unary};

/// Kernels know them by their place here.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the variants are named after their ops")]
pub enum Function {
    Scale,
    Sigmoid,
    Silu,
    Softplus,
    Exp,
    SignedSqrt,
    SqrtSoftplus,
    AddScaled,
    Mul,
    SwiGlu,
}

impl Function {
    /// An op's function, and its constants.
    ///
    /// # Panics
    /// Unless the op is a `Map`, a `Zip`, or a `Score` other than a softmax.
    pub fn of(op: &Op) -> (Self, [f32; 2]) {
        match *op {
            Op::Map(_, Unary::Scale(factor)) => (Self::Scale, [factor, 0.0]),
            Op::Map(_, Unary::Sigmoid { scale, bias }) => (Self::Sigmoid, [scale, bias]),
            Op::Map(_, Unary::Silu) => (Self::Silu, [0.0; 2]),
            Op::Map(_, Unary::Softplus) => (Self::Softplus, [0.0; 2]),
            Op::Map(_, Unary::Exp) => (Self::Exp, [0.0; 2]),
            Op::Map(_, Unary::SignedSqrt { floor }) => (Self::SignedSqrt, [floor, 0.0]),
            Op::Score(_, Scoring::Sigmoid) => (Self::Sigmoid, [1.0, 0.0]),
            Op::Score(_, Scoring::SqrtSoftplus) => (Self::SqrtSoftplus, [0.0; 2]),
            Op::Zip(.., Binary::AddScaled(factor)) => (Self::AddScaled, [factor, 0.0]),
            Op::Zip(.., Binary::Mul) => (Self::Mul, [0.0; 2]),
            Op::Zip(.., Binary::SwiGlu { limit }) => (Self::SwiGlu, [limit, 0.0]),
            _ => panic!("the op does not work entry by entry"),
        }
    }
}
