//! Internal to Forebay: the pages and blocks that hold what a sequence remembers.
