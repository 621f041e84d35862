//! Internal to Forebay: seeded checkpoints for tests.
