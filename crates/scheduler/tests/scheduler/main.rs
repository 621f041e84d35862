//! The scheduler and the prefix cache, on tiny models. Every reply is compared with a plain run of the engine.

mod batching;
mod faults;
mod folder;
mod handoffs;
mod lanes;
mod overview;
mod prefixes;
mod rig;
