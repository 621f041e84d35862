//! Internal to Forebay: each architecture, as a function from checkpoint to program.
