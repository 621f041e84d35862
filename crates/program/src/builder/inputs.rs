//! Inputs and parameters.

use forebay_format::Matrix;

use super::{Builder, Kind, Result, ensure};
use crate::{BankId, Input, Integers, NgramHash, Param, ParamId, Rows, Table, Transform, Value};

impl Builder {
    /// Declares a small vector.
    pub fn param(&mut self, param: Param) -> Result<ParamId> {
        if let Param::Stored(matrix, transform) = &param {
            self.numbers(matrix)?;
            if let Transform::Repeat(counts) = transform {
                let (name, stored, needed) = (&matrix.name, matrix.rows * matrix.cols, counts.len());
                ensure!(self, stored == needed, "`{name}` has {stored} values, but {needed} are needed");
                self.bounded(counts.iter().fold(0, |sum, &count| count.saturating_add(sum)))?;
            }
        }
        self.bounded(param.width())?;
        self.program.params.push(param);
        Ok(ParamId(self.program.params.len() - 1))
    }

    /// See [`Input::Embedding`].
    pub fn embedding(&mut self, table: Table) -> Result<Value> {
        let width = self.table_width(&table)?;
        self.covers_vocab(&table.0[0].name, table.rows())?;
        self.input(Input::Embedding(table), width, Kind::Numbers)
    }

    /// See [`Input::Ngrams`]. The hash's values need not be in the headers: whoever reads them must
    /// check that sizes are positive and that each head lies inside the table.
    pub fn ngrams(&mut self, table: Table, hash: NgramHash) -> Result<Value> {
        let width = self.table_width(&table)?;
        let constants = [&hash.multipliers, &hash.sizes, &hash.offsets];
        for constants in constants {
            if let Integers::Stored(matrix) = constants {
                self.integers(matrix)?;
            }
        }
        let [longest, heads, offsets] = constants.map(Integers::count);
        let [multipliers, sizes, name] = constants.map(Integers::name);
        ensure!(self, longest >= 2, "`{multipliers}` has {longest} value, but at least 2 are needed");
        ensure!(self, offsets == heads, "`{name}` has {offsets} values, but `{sizes}` has {heads}");
        self.split(format_args!("`{sizes}`"), heads, longest - 1, "n-gram lengths")?;
        let (boundary, vocab) = (hash.boundary as usize, self.program.vocab);
        ensure!(self, boundary < vocab, "the n-gram boundary {boundary} is outside the {vocab} tokens");
        self.input(Input::Ngrams(table, hash), heads.saturating_mul(width), Kind::Numbers)
    }

    /// See [`Input::Routes`]. Whoever reads the table must check that its ids are in the bank.
    pub fn routes(&mut self, table: Matrix, bank: BankId) -> Result<Value> {
        self.integers(&table)?;
        self.covers_vocab(&table.name, table.rows)?;
        let (name, cols) = (&table.name, table.cols);
        let (used, among) = (self.program.banks[bank.0].used, self.program.banks[bank.0].experts.len());
        ensure!(self, cols == used, "`{name}` names {cols} experts for a token, but a token uses {used}");
        self.input(Input::Routes(table, bank), used, Kind::Choices { among })
    }

    /// See [`Input::Angles`]. The same angles asked for twice are one input.
    pub fn angles(&mut self, frequencies: &[f32], lag: usize) -> Result<Value> {
        let known = self.program.inputs.iter().find(|(_, input)| {
            matches!(input, Input::Angles { frequencies: f, lag: l } if f == frequencies && *l == lag)
        });
        if let Some(&(value, _)) = known {
            return Ok(value);
        }
        ensure!(self, frequencies.iter().all(|f| f.is_finite()), "a rotary frequency is not finite");
        let input = Input::Angles { frequencies: frequencies.to_vec(), lag };
        self.input(input, 2 * frequencies.len(), Kind::Numbers)
    }

    fn input(&mut self, input: Input, width: usize, kind: Kind) -> Result<Value> {
        let value = self.value(Rows::Tokens, width, kind)?;
        self.program.inputs.push((value, input));
        Ok(value)
    }

    fn table_width(&self, table: &Table) -> Result<usize> {
        ensure!(self, !table.0.is_empty(), "a table has no parts");
        let (first, width) = (&table.0[0].name, table.0[0].cols);
        for part in &table.0 {
            self.numbers(part)?;
            let (name, cols) = (&part.name, part.cols);
            ensure!(self, cols == width, "`{name}` has {cols} columns, but `{first}` has {width}");
        }
        Ok(width)
    }

    fn covers_vocab(&self, name: &str, rows: usize) -> Result<()> {
        let vocab = self.program.vocab;
        ensure!(self, rows >= vocab, "`{name}` has {rows} rows, but the vocabulary has {vocab} tokens");
        Ok(())
    }
}
