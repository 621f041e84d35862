//! Internal to Forebay: from logits to a token.
