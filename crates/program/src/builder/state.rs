//! State, and the ops that look at earlier positions.

use super::{Builder, Kind, Result, ensure};
use crate::{
    Attend, CellId, DeltaRule, Log, LogId, Op, PAGE, ParamId, Pooling, Recent, Rows, Select, Selection,
    Sharing, Source, Value, Window, WindowId,
};

/// The most f32 in one window or cell: 4 GiB.
const MAX_STATE: usize = 1 << 30;

impl Builder {
    /// Declares a log and appends `x` to it, so no op can read a log before its [`Op::Store`].
    pub fn store(&mut self, x: Value, stride: usize) -> Result<LogId> {
        let width = self.tokens(x)?;
        ensure!(self, PAGE.is_multiple_of(stride), "a stride of {stride} does not divide a page of {PAGE}");
        let log = LogId(self.program.logs.len());
        self.program.logs.push(Log { width, stride });
        self.effect(Op::Store(x, log));
        Ok(log)
    }

    /// Declares a window over the latest `len` rows of `x`. Its last reader is followed by
    /// [`Builder::keep`].
    pub fn window(&mut self, x: Value, len: usize) -> Result<Recent> {
        let width = self.tokens(x)?;
        self.state_size(width.saturating_mul(len))?;
        self.program.windows.push(Window { width, len });
        self.unkept.push(Some(x));
        Ok(Recent { value: x, window: WindowId(self.unkept.len() - 1) })
    }

    /// See [`Op::Keep`].
    pub fn keep(&mut self, x: Recent) -> Result<()> {
        self.recent(x, 1)?;
        self.unkept[x.window.0] = None;
        self.effect(Op::Keep(x));
        Ok(())
    }

    /// See [`Op::Pool`].
    pub fn pool(&mut self, x: Recent, stride: usize, pooling: Pooling) -> Result<Value> {
        ensure!(self, stride > 0, "a pool has a stride of 0, but at least 1 is needed");
        let groups = if matches!(pooling, Pooling::Gated { overlap: true, .. }) { 2 } else { 1 };
        let reach = stride.saturating_mul(groups);
        let width = self.recent(x, reach)?;
        if let Pooling::Gated { gates, bias, .. } = pooling {
            self.recent(gates, reach)?;
            self.sized(gates.value, Rows::Tokens, width, "a pool's gate")?;
            self.sized(bias, Rows::Tokens, stride * width, "a pool's bias")?;
        }
        let width = self.split("an overlapping pool's input", width, groups, "halves")?;
        self.emit(Op::Pool { x, stride, pooling }, Rows::Tokens, width)
    }

    /// See [`Select`].
    pub fn select(&mut self, select: Select) -> Result<Value> {
        let keys = self.program.logs[select.keys.0];
        let heads = self.groups("an index query", self.tokens(select.queries)?, keys.width)?;
        self.sized(select.weights, Rows::Tokens, heads, "the weight of the index heads")?;
        self.node(Op::Select(select), Rows::Tokens, select.count, Kind::Entries { stride: keys.stride })
    }

    /// See [`Attend`].
    pub fn attend(&mut self, attend: Attend) -> Result<Value> {
        let Attend { heads, kv_heads, value_width, .. } = attend;
        let key_width = self.split("the query", self.tokens(attend.queries)?, heads, "heads")?;
        self.share(heads, kv_heads)?;
        if let Some(sinks) = attend.sinks {
            self.sized(sinks, Rows::Tokens, heads, "the sink")?;
        }
        let count = attend.sources.len();
        ensure!(self, (1..=2).contains(&count), "attention has {count} sources, but takes 1 or 2");
        let mut never_empty = attend.sinks.is_some();
        for &source in &attend.sources {
            let (keys, values) = match source {
                Source::Window(recent) => (Log { width: self.recent(recent, 1)?, stride: 1 }, None),
                Source::Log { keys, values, selection } => {
                    let log = self.program.logs[keys.0];
                    selection.map_or(Ok(()), |selection| self.selection(selection, log))?;
                    (log, (values != keys).then(|| self.program.logs[values.0]))
                }
            };
            never_empty |= keys.stride == 1;
            self.heads("the keys", keys.width, kv_heads, key_width)?;
            if let Some(values) = values {
                self.heads("the values", values.width, kv_heads, value_width)?;
                let (keys, values) = (keys.stride, values.stride);
                ensure!(self, keys == values, "the keys have a stride of {keys}, but the values {values}");
            } else {
                let fits = value_width <= key_width;
                ensure!(self, fits, "a value of {value_width} cannot be the start of a key of {key_width}");
            }
        }
        ensure!(self, never_empty, "attention has neither a key nor a sink at the first position");
        self.emit(Op::Attend(attend), Rows::Tokens, heads.saturating_mul(value_width))
    }

    /// See [`Op::Conv`]. The window holds at least `(taps - 1) * dilation` rows.
    pub fn conv(&mut self, x: Recent, kernel: ParamId, dilation: usize) -> Result<Value> {
        ensure!(self, dilation > 0, "a convolution has a dilation of 0, but at least 1 is needed");
        let name = self.describe(kernel.into(), "a convolution's kernel");
        let width = self.tokens(x.value)?;
        let taps = self.split(name, self.program.params[kernel.0].width(), width, "channels")?;
        self.recent(x, (taps - 1).saturating_mul(dilation))?;
        self.emit(Op::Conv { x, kernel, dilation }, Rows::Tokens, width)
    }

    /// See [`DeltaRule`]. It declares the cell.
    pub fn delta_rule(
        &mut self,
        [queries, keys, values]: [Value; 3],
        decay: Value,
        beta: Value,
        key_heads: usize,
        sharing: Sharing,
    ) -> Result<Value> {
        let (heads, width) = (self.tokens(decay)?, self.tokens(values)?);
        self.sized(beta, Rows::Tokens, heads, "DeltaNet's beta")?;
        self.sized(queries, Rows::Tokens, self.tokens(keys)?, "DeltaNet's query")?;
        self.share(heads, key_heads)?;
        self.split("DeltaNet's value", width, heads, "heads")?;
        let key_width = self.split("DeltaNet's key", self.width(keys), key_heads, "heads")?;
        self.state_size(key_width * width)?;
        let cell = CellId(self.program.cells.len());
        self.program.cells.push(key_width * width);
        let rule = DeltaRule { queries, keys, values, decay, beta, key_heads, sharing, cell };
        self.emit(Op::DeltaRule(rule), Rows::Tokens, width)
    }

    /// The width of a window that can still be read, `reach` positions back.
    fn recent(&self, x: Recent, reach: usize) -> Result<usize> {
        let owner = self.unkept[x.window.0];
        ensure!(self, owner.is_some(), "a window is used after it has moved on");
        ensure!(self, owner == Some(x.value), "a window is used with another value than its own");
        let Window { width, len } = self.program.windows[x.window.0];
        ensure!(self, len >= reach, "a window holds {len} positions, but {reach} are needed");
        Ok(width)
    }

    fn selection(&self, selection: Selection, log: Log) -> Result<()> {
        let Kind::Entries { stride } = self.kinds[selection.ids.0] else {
            return Err(self.error(format_args!("a selection needs the ids that an indexer chose")));
        };
        let block = selection.block.saturating_mul(log.stride);
        ensure!(self, block == stride, "an index entry covers {stride} positions, but its block {block}");
        Ok(())
    }

    fn share(&self, heads: usize, key_heads: usize) -> Result<()> {
        ensure!(self, heads.is_multiple_of(key_heads), "{heads} heads cannot share {key_heads} key heads");
        Ok(())
    }

    fn heads(&self, what: &str, width: usize, heads: usize, head: usize) -> Result<()> {
        let needed = heads.saturating_mul(head);
        ensure!(self, width == needed, "{what} are {width} wide, but {heads} heads of {head} are {needed}");
        Ok(())
    }

    fn state_size(&self, len: usize) -> Result<()> {
        let fits = (1..=MAX_STATE).contains(&len);
        ensure!(self, fits, "a state would hold {len} values, but must hold 1 to {MAX_STATE}");
        Ok(())
    }
}
