//! The scalar reference: the definition of each op's arithmetic, one row at a time.
//!
//! The order of every sum here depends on widths and absolute positions alone, and `mul_add` marks
//! every fused operation. A CPU kernel may tile rows as it likes, but must give these bits.
//!
//! The functions are `#[inline(always)]`, so that a caller compiled for wider instructions gets
//! them vectorised. That cannot change a bit: Rust never reorders or fuses float arithmetic.

pub mod attention;
pub mod math;
pub mod matmul;
pub mod recurrent;
pub mod routing;
pub mod rows;
pub mod state;
