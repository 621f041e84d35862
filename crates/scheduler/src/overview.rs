//! What can be seen of an engine from another thread, even in the middle of a step.

use std::sync::Arc;

use forebay_engine::plan::Report;
use forebay_engine::{Census, Engine};
use forebay_program::Op;

/// An engine's plan, and its experts as they are now.
pub struct Overview {
    /// As `forebay plan` gives it.
    pub plan: Report,
    /// The layers that have experts, in order.
    pub layers: Vec<Layer>,
}

/// The experts of one layer.
pub struct Layer {
    /// From 0, among all layers.
    pub number: usize,
    /// Their tiers and heat.
    pub census: Arc<Census>,
}

impl Overview {
    pub(crate) fn new(engine: &Engine) -> Self {
        let (program, census) = (engine.program(), engine.census());
        let layers = program.nodes.iter().enumerate().filter_map(|(index, node)| {
            let Op::Experts { bank, .. } = node.op else { return None };
            let number = program.layers.partition_point(|&first| first <= index).saturating_sub(1);
            Some(Layer { number, census: census[bank.0].clone() })
        });
        Self { plan: Report::new(engine.plan()), layers: layers.collect() }
    }
}
