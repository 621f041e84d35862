//! Internal to Forebay: tokenizers and prompt formats.
