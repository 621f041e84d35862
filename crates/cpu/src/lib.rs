//! Internal to Forebay: the CPU back end.
