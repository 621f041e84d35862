//! One module for each architecture: its config and its tensors.
//!
//! Sizes are unlike each other and constants are not the usual ones, so that a mix-up or an unread key
//! shows. Gains are chosen so that every tensor moves the logits, which the reference script checks.

pub(crate) mod deepseek_v2;
pub(crate) mod deepseek_v4;
pub(crate) mod granitemoe;
mod mlp;
pub(crate) mod qwen3_moe;
pub(crate) mod qwen4_exp;
mod qwen_chat;
