//! Routers and experts.

use super::{Builder, Kind, Result, ensure};
use crate::{Bank, BankId, Groups, Op, Rows, Scoring, Value};

impl Builder {
    /// Declares a layer's experts. Banks are used once each, in the order of their declaration.
    pub fn bank(&mut self, bank: Bank) -> Result<BankId> {
        let (used, count) = (bank.used, bank.experts.len());
        ensure!(self, (1..=count).contains(&used), "a token uses {used} experts, but there are {count}");
        let first = &bank.experts[0].gate;
        let (inner, width) = (first.rows, first.cols);
        self.bounded(inner)?;
        for expert in &bank.experts {
            let shapes = [[inner, width], [inner, width], [width, inner]];
            for (matrix, needed) in expert.matrices().into_iter().zip(shapes) {
                self.numbers(matrix)?;
                let (name, shape, first) = (&matrix.name, [matrix.rows, matrix.cols], &first.name);
                ensure!(self, shape == needed, "`{name}` is {shape:?}, but `{first}` implies {needed:?}");
            }
        }
        self.program.banks.push(bank);
        Ok(BankId(self.program.banks.len() - 1))
    }

    /// See [`Op::Score`].
    pub fn score(&mut self, logits: Value, scoring: Scoring) -> Result<Value> {
        self.emit(Op::Score(logits, scoring), Rows::Tokens, self.tokens(logits)?)
    }

    /// See [`Op::BestGroups`].
    pub fn best_groups(&mut self, scores: Value, groups: Groups) -> Result<Value> {
        let (Groups { count, kept, judged_by }, width) = (groups, self.tokens(scores)?);
        let (size, most) = (self.split("a router's row", width, count, "groups")?, Groups::MOST);
        ensure!(self, count <= most, "a router has {count} groups, but may have at most {most}");
        ensure!(self, (1..=count).contains(&kept), "cannot keep the best {kept} of {count} groups");
        let fits = (1..=size.min(2)).contains(&judged_by);
        ensure!(self, fits, "cannot judge a group of {size} scores by its best {judged_by}");
        self.emit(Op::BestGroups(scores, groups), Rows::Tokens, width)
    }

    /// See [`Op::TopK`].
    pub fn top_k(&mut self, x: Value, count: usize) -> Result<Value> {
        let among = self.tokens(x)?;
        ensure!(self, (1..=among).contains(&count), "cannot choose the best {count} of {among} scores");
        self.node(Op::TopK(x, count), Rows::Tokens, count, Kind::Choices { among })
    }

    /// See [`Op::Weigh`].
    pub fn weigh(&mut self, scores: Value, ids: Value, normalise: bool, scale: f32) -> Result<Value> {
        let used = self.choices(ids, self.tokens(scores)?)?;
        self.emit(Op::Weigh { scores, ids, normalise, scale }, Rows::Tokens, used)
    }

    /// See [`Op::Request`].
    pub fn request(&mut self, ids: Value, bank: BankId) -> Result<()> {
        self.answered()?;
        let (index, next) = (bank.0, self.banks_used);
        ensure!(self, index == next, "bank {index} is requested, but bank {next} is next");
        let Bank { ref experts, used } = self.program.banks[index];
        let chosen = self.choices(ids, experts.len())?;
        ensure!(self, chosen == used, "the router chooses {chosen} experts, but a token uses {used}");
        self.requested = Some((ids, bank));
        self.banks_used += 1;
        self.effect(Op::Request(ids, bank));
        Ok(())
    }

    /// See [`Op::Experts`]. The ids and the bank are those of the open [`Builder::request`].
    pub fn experts(&mut self, x: Value, limit: f32) -> Result<Value> {
        let Some((ids, bank)) = self.requested else {
            return Err(self.error(format_args!("experts run without a request")));
        };
        self.limit(limit)?;
        let (gate, width) = (&self.program.banks[bank.0].experts[0].gate, self.tokens(x)?);
        let (name, cols) = (&gate.name, gate.cols);
        ensure!(self, cols == width, "`{name}` has {cols} columns, but its input has {width} values");
        self.requested = None;
        self.emit(Op::Experts { x, ids, bank, limit }, Rows::Tokens, self.width(ids) * width)
    }

    /// The number of ids in a row, each of which must name one of `experts`.
    fn choices(&self, ids: Value, experts: usize) -> Result<usize> {
        let Kind::Choices { among } = self.kinds[ids.0] else {
            return Err(self.error(format_args!("an op needs the ids of experts")));
        };
        ensure!(self, among == experts, "the router chooses among {among} experts, but there are {experts}");
        Ok(self.width(ids))
    }
}
