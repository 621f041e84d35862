//! Internal to Forebay: the planner and the executor.
