//! Layers with the device that they are to be planned on.

use std::sync::Arc;

use super::accelerated::{Bytes, CardCosts, vram_budget};
use super::{Card, Costs, Error, Host, Plan, Portion, Settings};

/// A device's layers, and what the planner is told about it.
#[derive(Clone)]
pub struct Seat {
    /// The layers.
    pub portion: Arc<Portion>,
    /// The same for every seat, but for the working memory.
    pub host: Host,
    /// Absent for the processor.
    pub card: Option<Card>,
    /// In place of [`Settings::vram`].
    pub vram: Option<usize>,
    /// In place of [`Settings::cpu_share`].
    pub cpu_share: Option<f64>,
}

impl Seat {
    /// With no settings of its own.
    pub fn new(portion: Arc<Portion>, host: Host, card: Option<Card>) -> Self {
        Self { portion, host, card, vram: None, cpu_share: None }
    }

    pub(super) fn own(&self, settings: Settings) -> Settings {
        Settings {
            vram: self.vram.or(settings.vram),
            cpu_share: self.cpu_share.or(settings.cpu_share),
            ..settings
        }
    }

    pub(super) fn plan(&self, settings: Settings) -> Result<Plan, Error> {
        match &self.card {
            None => Plan::new(&self.portion.program, settings, self.host),
            Some(card) => Plan::accelerated(&self.portion.program, settings, self.host, card.clone()),
        }
    }

    /// The least with which [`Seat::plan`] succeeds.
    pub(super) fn least(&self, settings: &Settings) -> Bytes {
        let costs = Costs::new(&self.portion.program, self.host);
        let context = costs.least_context(settings);
        match &self.card {
            None => Bytes { ram: costs.least(settings, context), vram: 0, pinned: 0 },
            Some(card) => CardCosts::new(costs, card, Bytes::UNLIMITED).least(settings, context),
        }
    }

    /// Whether the layers leave a quarter of a GPU's room for experts, a context and a chunk. It has one part in
    /// `parts` of what is free. No count of slots changes the answer.
    pub fn is_roomy(&self, settings: Settings, parts: usize) -> Result<bool, Error> {
        let Some(card) = &self.card else { return Ok(true) };
        let settings = Settings { slots: None, vram_slots: None, ..self.own(settings) };
        let budget = vram_budget(settings.vram, card)? / if settings.vram.is_some() { 1 } else { parts };
        let driver = card.footprint.overhead(0);
        Ok(self.least(&settings).vram.saturating_sub(driver) <= budget.saturating_sub(driver) / 4 * 3)
    }
}
