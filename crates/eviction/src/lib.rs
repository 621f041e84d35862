//! Internal to Forebay: which cached expert to give up.
