//! Builds a program and checks its shapes.

/// Builds a program.
pub struct Builder;

/// Shapes that disagree.
pub struct ShapeError;
