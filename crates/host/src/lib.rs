//! Internal to Forebay: the memory and processors that this process may use.
