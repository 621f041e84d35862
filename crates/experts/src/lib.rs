//! Internal to Forebay: the expert cache and the reads that fill it.
