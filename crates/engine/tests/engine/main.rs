//! The engine on the project's own test models: right answers, the same bits, and faults.

mod accelerated;
mod census;
mod faults;
mod late;
mod plans;
mod rig;
mod right;
mod same_bits;
mod simulated;
mod speeds;
mod split_plans;
mod splits;
mod tables;
mod tiers;
