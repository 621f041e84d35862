//! Internal to Forebay: constrained decoding of tool calls and structured output.
