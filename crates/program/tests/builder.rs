//! The builder infers shapes, and refuses each thing that a kernel could not run.

use forebay_format::{Extent, Format, Matrix};
use forebay_program::*;

type Result<T = Value> = std::result::Result<T, ShapeError>;

const VOCAB: usize = 10;

fn typed(name: &str, format: Format, rows: usize, cols: usize) -> Matrix {
    let offset = name.bytes().fold(0, |offset, byte| offset * 31 + u64::from(byte));
    let data = Extent { file: 0, offset, len: rows * format.row_bytes(cols) };
    Matrix { name: name.into(), format, rows, cols, data, scales: None, factor: None }
}

fn matrix(name: &str, rows: usize, cols: usize) -> Matrix {
    typed(name, Format::F32, rows, cols)
}

fn integers(name: &str, rows: usize, cols: usize) -> Matrix {
    typed(name, Format::I64, rows, cols)
}

fn value(b: &mut Builder, width: usize) -> Value {
    b.embedding(Table(vec![matrix("embed", VOCAB, width)])).unwrap()
}

fn param(b: &mut Builder, width: usize) -> ParamId {
    b.param(Param::Stored(matrix("p", 1, width), Transform::None)).unwrap()
}

fn log(b: &mut Builder, width: usize, stride: usize) -> LogId {
    let x = value(b, width);
    b.store(x, stride).unwrap()
}

fn window(b: &mut Builder, width: usize, len: usize) -> Recent {
    let x = value(b, width);
    b.window(x, len).unwrap()
}

fn bank(count: usize, used: usize) -> Bank {
    let expert = Expert { gate: matrix("gate", 4, 12), up: matrix("up", 4, 12), down: matrix("down", 12, 4) };
    Bank { experts: vec![expert; count], used }
}

fn hash(longest: usize, sizes: usize, offsets: usize) -> NgramHash {
    let [multipliers, sizes, offsets] = [("m", longest), ("s", sizes), ("o", offsets)]
        .map(|(name, len)| Integers::Stored(integers(name, 1, len)));
    NgramHash { multipliers, sizes, offsets, boundary: 0 }
}

fn table() -> Table {
    Table(vec![matrix("t", 50, 3)])
}

/// Four heads that share two key heads.
fn attend(queries: Value, keys: LogId, values: LogId, selection: Option<Selection>) -> Attend {
    let sources = vec![Source::Log { keys, values, selection }];
    Attend { queries, heads: 4, kv_heads: 2, value_width: 3, scale: 1.0, sinks: None, sources }
}

fn norm(group: usize, weight: Option<ParamId>) -> Norm {
    Norm { kind: NormKind::Rms, group, eps: 1e-6, weight }
}

fn rope(head: usize, start: usize) -> Rope {
    Rope { head, start, pairing: Pairing::Halves, inverse: false }
}

/// A builder in layer 0, and a value of width 12.
fn start() -> (Builder, Value) {
    let mut b = Builder::new("test", VOCAB, 100);
    let x = value(&mut b, 12);
    b.layer().unwrap();
    (b, x)
}

#[track_caller]
fn refused<T>(message: &str, steps: impl FnOnce(&mut Builder, Value) -> Result<T>) {
    let (mut b, x) = start();
    let error = steps(&mut b, x).err().expect(message).to_string();
    assert!(error.contains(message), "`{error}` lacks `{message}`");
}

#[track_caller]
fn makes(width: usize, steps: impl FnOnce(&mut Builder, Value) -> Result) {
    let (mut b, x) = start();
    let result = steps(&mut b, x).unwrap();
    assert_eq!(b.width(result), width);
}

#[test]
fn a_whole_program_shares_weights_and_angles() -> Result<()> {
    let (mut b, x) = start();
    let whole = matrix("w", 24, 12);
    let x = b.matmul(x, whole.slice(0..12).unwrap(), 1, Rounding::Allowed)?;
    let x = b.matmul(x, whole.slice(12..24).unwrap(), 1, Rounding::Allowed)?;
    let x = b.matmul(x, whole.slice(0..12).unwrap(), 1, Rounding::Never)?;
    let angles = b.angles(&[1.0], 0)?;
    assert_eq!(b.angles(&[1.0], 0)?, angles);
    assert_ne!(b.angles(&[1.0], 3)?, angles);
    assert_ne!(b.angles(&[0.5], 0)?, angles);
    b.layer()?;
    let (bank, ids) = (b.bank(bank(12, 2))?, b.top_k(x, 2)?);
    b.request(ids, bank)?;
    let (weights, outputs) = (b.weigh(x, ids, true, 1.0)?, b.experts(x, f32::INFINITY)?);
    let x = b.mix(outputs, weights, 2, Some(x))?;
    let x = b.pick(x)?;
    let logits = b.matmul(x, matrix("head", VOCAB, 12), 1, Rounding::Allowed)?;
    let program = b.finish(logits)?;
    assert_eq!((program.weights.len(), program.inputs.len()), (3, 4));
    assert_eq!(program.layers, [0, 3]);
    let widths: Vec<_> = program.nodes.iter().map(|node| program.width(node.out)).collect();
    assert_eq!(widths, [12, 12, 12, 2, 0, 2, 24, 12, 12, VOCAB]);
    assert_eq!(program.values[program.logits.0].rows, Rows::Outputs);
    Ok(())
}

#[test]
fn inputs() {
    makes(12, |b, _| b.ngrams(table(), hash(3, 4, 4)));
    refused("no parts", |b, _| b.embedding(Table(vec![])));
    refused("`e` has 9 rows, but the vocabulary has 10", |b, _| b.embedding(Table(vec![matrix("e", 9, 4)])));
    refused("`e` is I64", |b, _| b.embedding(Table(vec![integers("e", 10, 4)])));
    refused("`f` has 5 columns, but `e` has 4", |b, _| {
        b.embedding(Table(vec![matrix("e", 9, 4), matrix("f", 9, 5)]))
    });
    refused("`m` has 1 value", |b, _| b.ngrams(table(), hash(1, 4, 4)));
    refused("`o` has 2 values, but `s` has 4", |b, _| b.ngrams(table(), hash(3, 4, 2)));
    refused("`s` has 5 values, which do not split into 2", |b, _| b.ngrams(table(), hash(3, 5, 5)));
    refused("`s` is F32", |b, _| {
        b.ngrams(table(), NgramHash { sizes: Integers::Stored(matrix("s", 1, 4)), ..hash(3, 4, 4) })
    });
    refused("boundary 10", |b, _| b.ngrams(table(), NgramHash { boundary: 10, ..hash(3, 4, 4) }));
    refused("not finite", |b, _| b.angles(&[f32::NAN], 0));
    refused("have 0 values", |b, _| b.angles(&[], 0));
    refused("have 0 values", |b, _| b.param(Param::Constant(vec![])));
    let repeated = |counts: &[usize]| Param::Stored(matrix("p", 1, 2), Transform::Repeat(counts.to_vec()));
    refused("`p` has 2 values, but 3", |b, _| b.param(repeated(&[1, 1, 1])));
    refused("must have 1 to", |b, _| b.param(repeated(&[usize::MAX, 2])));
    for (table, message) in [
        (matrix("r", 10, 2), "`r` is F32"),
        (integers("r", 9, 2), "`r` has 9 rows"),
        (integers("r", 10, 3), "`r` names 3 experts for a token, but a token uses 2"),
    ] {
        refused(message, |b, _| b.bank(bank(4, 2)).and_then(|bank| b.routes(table, bank)));
    }
}

#[test]
fn rowwise_ops() {
    makes(6, |b, x| b.copy(x, Runs { offset: 2, len: 2, stride: 4, count: 3 }));
    refused("entry 13 of a row of 12", |b, x| b.copy(x, Runs { offset: 3, len: 2, stride: 4, count: 3 }));
    refused("of a row of 12", |b, x| b.copy(x, Runs { offset: 1, len: 1, stride: usize::MAX, count: 3 }));
    refused("must have 1 to", |b, x| b.repeat(x, usize::MAX));
    makes(3, |b, x| b.dot(x, x, 4));
    refused("no multiple of 0", |b, x| b.dot(x, x, 0));
    refused("has 4 values, but 12", |b, x| b.slice(x, 0, 4).and_then(|y| b.dot(x, y, 4)));
    refused("5 values, which cannot fill 12", |b, x| b.slice(x, 0, 5).and_then(|y| b.add(x, y)));
    refused("limit is NaN", |b, x| b.zip(x, x, Binary::SwiGlu { limit: f32::NAN }));
    makes(8, |b, x| b.matmul(x, matrix("w", 8, 3), 4, Rounding::Allowed));
    for (matrix, groups, message) in [
        (matrix("w", 8, 11), 1, "in layer 0, `w` has 11 columns, but its input has 12 values"),
        (matrix("w", 8, 4), 3, "output of `w` has 8 values, which do not split into 3"),
        (matrix("w", 10, 2), 5, "input of `w` has 12 values, which do not split into 5"),
        (matrix("w", 8, 12), 0, "into 0 groups"),
        (matrix("w", 0, 12), 1, "`w` is empty"),
        (integers("w", 8, 12), 1, "`w` is I64"),
    ] {
        refused(message, |b, x| b.matmul(x, matrix, groups, Rounding::Allowed));
    }
    refused("no multiple of 5", |b, x| b.norm(x, norm(5, None)));
    refused("`p` has 6 values, but a group has 4 and the row 12", |b, x| {
        let weight = param(b, 6);
        b.norm(x, norm(4, Some(weight)))
    });
    let turn = |span, rope| move |b: &mut Builder, x| b.slice(x, 0, span).and_then(|a| b.rope(x, a, rope));
    makes(12, turn(4, rope(6, 2)));
    refused("entry 7 of a head of 6", turn(4, rope(6, 3)));
    refused("no multiple of 5", turn(4, rope(5, 0)));
    refused("span has 3 values", turn(3, rope(6, 0)));
    let mix = |weights, parts, base: bool| {
        move |b: &mut Builder, x| b.slice(x, 0, weights).and_then(|w| b.mix(x, w, parts, base.then_some(x)))
    };
    makes(8, mix(6, 3, false));
    refused("input has 12 values, which do not split into 5", mix(5, 5, false));
    refused("weight has 4 values, which do not split into 3", mix(4, 3, false));
    refused("base has 12 values, but 8", mix(6, 3, true));
    refused("square", |b, x| b.sinkhorn(x, 20, 1e-6));
    refused("0 rounds", |b, x| b.slice(x, 0, 9).and_then(|y| b.sinkhorn(y, 0, 1e-6)));
}

#[test]
fn windows() {
    refused("stride of 3", |b, x| b.store(x, 3));
    refused("stride of 0", |b, x| b.store(x, 0));
    refused("hold 0 values", |b, x| b.window(x, 0));
    refused("must hold 1 to", |b, x| b.window(x, usize::MAX));
    refused("never moved on", |b, x| b.window(x, 4).and_then(|_| b.layer()));
    refused("another value", |b, x| {
        let other = window(b, 5, 4);
        b.keep(Recent { value: x, ..other })
    });
    refused("after it has moved on", |b, x| {
        let x = b.window(x, 4)?;
        b.keep(x)?;
        b.pool(x, 4, Pooling::Mean)
    });
    refused("holds 3 positions, but 4", |b, x| b.window(x, 3).and_then(|x| b.pool(x, 4, Pooling::Mean)));
    refused("stride of 0", |b, x| b.window(x, 3).and_then(|x| b.pool(x, 0, Pooling::Mean)));
    let gated = |width, len, gate_width, gate_len, bias| {
        move |b: &mut Builder, _| {
            let (x, gates, bias) = (window(b, width, len), window(b, gate_width, gate_len), param(b, bias));
            b.pool(x, 4, Pooling::Gated { gates, bias, overlap: true })
        }
    };
    makes(3, gated(6, 8, 6, 8, 24));
    refused("holds 7 positions, but 8", gated(6, 7, 6, 8, 24));
    refused("holds 4 positions, but 8", gated(6, 8, 6, 4, 24));
    refused("gate has 4 values, but 6", gated(6, 8, 4, 8, 24));
    refused("`p` has 6 values, but 24", gated(6, 8, 6, 8, 6));
    refused("2 halves", gated(5, 8, 5, 8, 20));
    let conv = |len, kernel, dilation| {
        move |b: &mut Builder, _| {
            let (x, kernel) = (window(b, 5, len), param(b, kernel));
            b.conv(x, kernel, dilation)
        }
    };
    makes(5, conv(9, 20, 3));
    refused("holds 8 positions, but 9", conv(8, 20, 3));
    refused("`p` has 21 values, which do not split into 5", conv(9, 21, 3));
    refused("dilation of 0", conv(9, 20, 0));
}

#[test]
fn attention() {
    let with = |[keys, values]: [(usize, usize); 2], change: fn(&mut Builder, &mut Attend)| {
        move |b: &mut Builder, x| {
            let mut attend = attend(x, log(b, keys.0, keys.1), log(b, values.0, values.1), None);
            change(b, &mut attend);
            b.attend(attend)
        }
    };
    let plain = [(6, 1); 2];
    makes(20, with([(6, 1), (10, 1)], |_, a| a.value_width = 5));
    refused("into 5 heads", with(plain, |_, a| a.heads = 5));
    refused("4 heads cannot share 3", with(plain, |_, a| a.kv_heads = 3));
    refused("4 heads cannot share 0", with(plain, |_, a| a.kv_heads = 0));
    refused("0 sources", with(plain, |_, a| a.sources.clear()));
    refused("`p` has 3 values, but 4", with(plain, |b, a| a.sinks = Some(param(b, 3))));
    refused("keys are 8 wide, but 2 heads of 3", with([(8, 1), (6, 1)], |_, _| {}));
    refused("values are 8 wide, but 2 heads of 3", with([(6, 1), (8, 1)], |_, _| {}));
    refused("stride of 1, but the values 2", with([(6, 1), (6, 2)], |_, _| {}));
    refused("neither a key nor a sink", with([(6, 4); 2], |_, _| {}));
    refused("keys are 4 wide", with(plain, |b, a| a.sources.push(Source::Window(window(b, 4, 8)))));
    refused("value of 4 cannot be the start of a key of 3", |b, x| {
        let keys = log(b, 6, 1);
        b.attend(Attend { value_width: 4, ..attend(x, keys, keys, None) })
    });

    let sparse = |key, weights, count, block| {
        move |b: &mut Builder, x| {
            let (keys, weights, kv) = (log(b, key, 4), param(b, weights).into(), log(b, 6, 1));
            let ids = b.select(Select { queries: x, weights, keys, count })?;
            b.attend(attend(x, kv, kv, Some(Selection { ids, block })))
        }
    };
    makes(12, sparse(4, 3, 7, 4));
    refused("no multiple of 5", sparse(5, 3, 7, 4));
    refused("`p` has 2 values, but 3", sparse(4, 2, 7, 4));
    refused("have 0 values", sparse(4, 3, 0, 4));
    refused("covers 4 positions, but its block 2", sparse(4, 3, 7, 2));
    refused("an indexer chose", |b, x| {
        let (kv, ids) = (log(b, 6, 1), b.top_k(x, 2)?);
        b.attend(attend(x, kv, kv, Some(Selection { ids, block: 1 })))
    });
}

#[test]
fn products_by_runs_of_rows() {
    let runs = |offset, len, stride| Runs { offset, len, stride, count: 3 };
    makes(6, |b, x| b.matmul_rows(x, matrix("w", 15, 4), runs(3, 2, 5), Rounding::Allowed));
    makes(21, |b, x| b.transposed(x, matrix("w", 15, 7), runs(0, 4, 5)));
    refused("up to row 16 of `w`", |b, x| b.transposed(x, matrix("w", 15, 7), runs(2, 4, 5)));
    refused("runs of 3 rows", |b, x| b.transposed(x, matrix("w", 15, 7), runs(0, 3, 5)));
    refused("overlap", |b, x| b.matmul_rows(x, matrix("w", 15, 4), runs(0, 2, 1), Rounding::Allowed));
    refused("0 values", |b, x| b.matmul_rows(x, matrix("w", 15, 4), runs(0, 0, 1), Rounding::Allowed));
}

#[test]
fn joins_and_groups() {
    makes(24, |b, x| b.join(x, x, 4));
    refused("6 values, which do not split into 4", |b, x| b.slice(x, 0, 6).and_then(|y| b.join(x, y, 4)));
    let groups = |count, kept, judged_by| Groups { count, kept, judged_by };
    makes(12, |b, x| b.best_groups(x, groups(6, 3, 2)));
    refused("split into 5", |b, x| b.best_groups(x, groups(5, 3, 2)));
    refused("best 7 of 6", |b, x| b.best_groups(x, groups(6, 7, 2)));
    refused("by its best 2", |b, x| b.best_groups(x, groups(12, 3, 2)));
    refused("by its best 3", |b, x| b.best_groups(x, groups(2, 1, 3)));
    refused("at most 256", |b, x| b.repeat(x, 25).and_then(|x| b.best_groups(x, groups(300, 3, 1))));
}

#[test]
fn delta_rule() {
    let rule = |widths: [usize; 5], key_heads| {
        move |b: &mut Builder, _| {
            let [q, k, v, decay, beta] = widths.map(|width| value(b, width));
            b.delta_rule([q, k, v], decay, beta, key_heads, Sharing::Neighbours)
        }
    };
    makes(18, rule([8, 8, 18, 6, 6], 2));
    refused("query has 4 values, but 8", rule([4, 8, 18, 6, 6], 2));
    refused("beta has 5 values, but 6", rule([8, 8, 18, 6, 5], 2));
    refused("6 heads cannot share 4", rule([8, 8, 18, 6, 6], 4));
    refused("key has 8 values, which do not split into 3", rule([8, 8, 18, 6, 6], 3));
    refused("value has 20 values, which do not split into 6", rule([8, 8, 20, 6, 6], 2));
    refused("must hold 1 to", rule([1 << 20, 1 << 20, 1 << 20, 1, 1], 1));
}

#[test]
fn routing() {
    refused("best 0 of 12", |b, x| b.top_k(x, 0));
    refused("best 13 of 12", |b, x| b.top_k(x, 13));
    refused("uses 1 experts, but there are 0", |b, _| b.bank(bank(0, 1)));
    refused("`odd` is [12, 5], but `gate` implies [12, 4]", |b, _| {
        let mut bank = bank(3, 1);
        bank.experts[2].down = matrix("odd", 12, 5);
        b.bank(bank)
    });
    refused("given ids", |b, x| b.top_k(x, 2).and_then(|ids| b.map(ids, Unary::Exp)));
    refused("needs the ids of experts", |b, x| b.weigh(x, x, true, 1.0));
    refused("among 12 experts, but there are 5", |b, x| {
        let (scores, ids) = (value(b, 5), b.top_k(x, 2)?);
        b.weigh(scores, ids, true, 1.0)
    });
    let request = |b: &mut Builder, x, count, used| {
        let (bank, ids) = (b.bank(bank(count, used))?, b.top_k(x, 2)?);
        b.request(ids, bank)
    };
    refused("among 12 experts, but there are 11", |b, x| request(b, x, 11, 2));
    refused("chooses 2 experts, but a token uses 3", |b, x| request(b, x, 12, 3));
    refused("not followed", |b, x| request(b, x, 12, 2).and_then(|()| request(b, x, 12, 2)));
    refused("not followed", |b, x| request(b, x, 12, 2).and_then(|()| b.layer()));
    refused("bank 1 is requested, but bank 0", |b, x| b.bank(bank(1, 1)).and_then(|_| request(b, x, 12, 2)));
    refused("without a request", |b, x| b.experts(x, 1.0));
    refused("bank 0 is requested, but bank 1", |b, x| {
        request(b, x, 12, 2)?;
        b.experts(x, 1.0)?;
        b.top_k(x, 2).and_then(|ids| b.request(ids, BankId(0)))
    });
    refused("`gate` has 12 columns, but its input has 5", |b, x| {
        request(b, x, 12, 2)?;
        b.slice(x, 0, 5).and_then(|y| b.experts(y, 1.0))
    });
}

#[test]
fn picked_rows_meet_neither_state_nor_other_rows() {
    type Step = fn(&mut Builder, Value, Value) -> Result<()>;
    let ops: [Step; 7] = [
        |b, _, y| b.pick(y).map(drop),
        |b, x, y| b.add(x, y).map(drop),
        |b, _, y| b.store(y, 1).map(drop),
        |b, _, y| b.window(y, 1).map(drop),
        |b, _, y| b.top_k(y, 1).map(drop),
        |b, _, y| b.score(y, Scoring::Softmax).map(drop),
        |b, x, y| b.rope(y, x, rope(12, 0)).map(drop),
    ];
    for op in ops {
        refused("needs rows for Tokens, but is given Outputs", |b, x| b.pick(x).and_then(|y| op(b, x, y)));
    }
}

#[test]
fn only_a_complete_program_is_finished() {
    let error = |steps: fn(&mut Builder, Value) -> Result| {
        let (mut b, x) = start();
        let logits = steps(&mut b, x).unwrap();
        b.finish(logits).unwrap_err().to_string()
    };
    assert!(error(|b, x| b.slice(x, 0, VOCAB)).contains("needs rows for Outputs"));
    assert_eq!(error(|b, x| b.pick(x)), "a row of logits has 12 values, but 10 are needed");
    assert!(error(|b, x| b.bank(bank(1, 1)).map(|_| x)).contains("only 0 of 1 banks"));
    assert!(error(|b, x| b.window(x, 1).map(|_| x)).contains("never moved on"));
}
