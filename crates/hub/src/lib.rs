//! Internal to Forebay: downloads from Hugging Face.
