//! A router and its experts.

use forebay_program::{Bank, Groups, Scoring, Transform, Value};

use super::bank::{self, Storage};
use crate::Result;
use crate::net::Net;
use crate::source::Config;

/// The most experts in a layer.
const MAX_EXPERTS: usize = 1 << 14;

/// How a token's experts are chosen.
#[derive(Clone, Copy)]
pub enum Choice {
    /// By their scores.
    Best,
    /// By their scores plus this tensor, which does not enter the weights.
    Biased(&'static str),
    /// By the token's row of this tensor.
    Table(&'static str),
}

/// A mixture of experts.
#[derive(Clone, Copy)]
pub struct Moe {
    pub router: &'static str,
    pub storages: &'static [Storage],
    pub count: usize,
    pub used: usize,
    pub inner: usize,
    pub scoring: Scoring,
    pub choice: Choice,
    /// Limits a choice by scores to the best groups of experts.
    pub groups: Option<Groups>,
    /// Whether the chosen weights are made to sum to 1.
    pub normalise: bool,
    /// Multiplies the weights, and never the shared expert.
    pub scale: f32,
    /// SwiGLU's bound.
    pub limit: f32,
}

impl Moe {
    /// The plainest kind: the best of a softmax, normalised. The keys give the number of experts
    /// and their inner width.
    pub fn read(
        config: &Config,
        [count, inner]: [&str; 2],
        router: &'static str,
        storages: &'static [Storage],
    ) -> Result<Self> {
        let count = config.get(count).whole(1..=MAX_EXPERTS)?;
        Ok(Self {
            router,
            storages,
            count,
            used: config.get("num_experts_per_tok").whole(1..=count)?,
            inner: config.size(inner)?,
            scoring: Scoring::Softmax,
            choice: Choice::Best,
            groups: None,
            normalise: true,
            scale: 1.0,
            limit: f32::INFINITY,
        })
    }

    /// The weighted sum of the chosen experts, plus the result of `shared`, which runs while they load.
    pub fn apply(
        self,
        net: &mut Net,
        x: Value,
        shared: impl FnOnce(&mut Net) -> Result<Option<Value>>,
    ) -> Result<Value> {
        let logits = net.precise(x, self.router, self.count)?;
        let scores = net.score(logits, self.scoring)?;
        let experts = bank::experts(&net.tensors, self.storages, self.count, self.inner, net.hidden)?;
        let bank = net.bank(Bank { experts, used: self.used })?;
        let ids = match self.choice {
            // Scores rise with logits, which cannot underflow into false ties.
            Choice::Best => self.choose(net, logits)?,
            Choice::Biased(name) => {
                let bias = net.stored(name, &[self.count], Transform::None)?;
                let biased = net.add(scores, bias)?;
                self.choose(net, biased)?
            }
            Choice::Table(name) => {
                let table = net.tensors.get(name, &[net.vocab, self.used])?;
                net.routes(table, bank)?
            }
        };
        net.request(ids, bank)?;
        let weights = net.weigh(scores, ids, self.normalise, self.scale)?;
        let base = shared(net)?;
        let outputs = net.experts(x, self.limit)?;
        Ok(net.mix(outputs, weights, self.used, base)?)
    }

    fn choose(self, net: &mut Net, merits: Value) -> Result<Value> {
        let merits = self.groups.map_or(Ok(merits), |groups| net.best_groups(merits, groups))?;
        Ok(net.top_k(merits, self.used)?)
    }
}
