//! Formats of 256 weights with a code for each, whose groups have small integer scales under an f16 factor.

use super::*;

/// `factor * (integer - offset)`.
#[inline(always)]
fn times<S: Simd>(s: S, factor: S::F, integer: S::I, offset: u32) -> S::F {
    s.mul(factor, s.convert(s.add_bits(integer, offset.wrapping_neg())))
}

/// 32 bytes of a [`Decoder::BYTEWISE`] format, in the order that the sink takes.
#[inline(always)]
unsafe fn run<S: Simd, K: Sink<S>>(s: S, _: &K, rows: &Lanes, at: usize) -> [S::I; 8] {
    unsafe { if K::LOOSE { s.loose32(rows, at) } else { s.gather32(rows, at) } }
}

/// Q4_K, or with fifth bits Q5_K.
#[inline(always)]
unsafe fn with_minimum<S: Simd>(s: S, rows: &Lanes, at: usize, five: bool, sink: &mut impl Sink<S>) {
    let [factors, a, b, c] = unsafe { s.gather16(rows, at) };
    let (d, d_min) = (f16(s, factors, 0), f16(s, factors, 1));
    let scales = [s.and(a, 0x3f3f_3f3f), s.or(s.and(c, NIBBLES), byte_fields(s, a, 2, 3, 4))];
    let minimums = [s.and(b, 0x3f3f_3f3f), s.or(byte_fields(s, c, 4, 1, 0), byte_fields(s, b, 2, 3, 4))];
    let fifth = if five { unsafe { run(s, sink, rows, at + 16) } } else { [factors; 8] };
    unrolled!(for pair in [0, 1, 2, 3] {
        let bytes = unsafe { run(s, sink, rows, at + if five { 48 } else { 16 } + pair * 32) };
        unrolled!(for nibble in [0, 1] {
            let part = pair * 2 + nibble;
            let mut codes = eight!(|i| byte_fields(s, bytes[i], 4, nibble, 0));
            if five {
                codes = eight!(|i| s.or(codes[i], byte_fields(s, fifth[i], 1, part, 4)));
            }
            sink.take(
                part,
                &Blocks {
                    codes,
                    scales: [times(s, d, field(s, scales[part / 4], 8, part % 4), 0); 2],
                    minimums: [times(s, d_min, field(s, minimums[part / 4], 8, part % 4), 0); 2],
                },
            );
        });
    });
}

decoder!(Q4K, up_to(15), |s, tile, at, _, sink| { with_minimum(s, &tile.data, at, false, sink) });

decoder!(Q5K, up_to(31), |s, tile, at, _, sink| { with_minimum(s, &tile.data, at, true, sink) });

decoder!(Q2K, up_to(3), |s, tile, at, _, sink| {
    let (packed, factors) = (s.gather16(&tile.data, at), s.gather4(&tile.data, at + 80));
    let (d, d_min) = (f16(s, factors, 0), f16(s, factors, 1));
    unrolled!(for half in [0, 1] {
        let pairs = run(s, sink, &tile.data, at + 16 + half * 32);
        unrolled!(for quarter in [0, 1, 2, 3] {
            let word = s.shr(packed[half * 2 + quarter / 2], quarter % 2 * 16);
            sink.take(
                half * 4 + quarter,
                &Blocks {
                    codes: eight!(|i| byte_fields(s, pairs[i], 2, quarter, 0)),
                    scales: [times(s, d, field(s, word, 4, 0), 0), times(s, d, field(s, word, 4, 2), 0)],
                    minimums: [
                        times(s, d_min, field(s, word, 4, 1), 0),
                        times(s, d_min, field(s, word, 4, 3), 0),
                    ],
                },
            );
        });
    });
});

decoder!(Q3K, centred(4), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (low, high) = ([s.gather4(rows, at + 96), s.gather4(rows, at + 100)], s.gather4(rows, at + 104));
    let (third, d) = (run(s, sink, rows, at), f16(s, s.gather4(rows, at + 106), 1));
    unrolled!(for half in [0, 1] {
        let pairs = run(s, sink, rows, at + 32 + half * 32);
        unrolled!(for quarter in [0, 1, 2, 3] {
            let (part, word) = (half * 4 + quarter, half * 2 + quarter / 2);
            let scales = s.or(byte_fields(s, low[word % 2], 4, half, 0), byte_fields(s, high, 2, word, 4));
            let scales = s.shr(scales, quarter % 2 * 16);
            sink.take(
                part,
                &Blocks::halves(
                    eight!(|i| s
                        .or(byte_fields(s, pairs[i], 2, quarter, 0), byte_fields(s, third[i], 1, part, 2))),
                    [times(s, d, field(s, scales, 8, 0), 32), times(s, d, field(s, scales, 8, 1), 32)],
                ),
            );
        });
    });
});

decoder!(Q6K, centred(32), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (scales, d) = (s.gather16(rows, at + 192), f16(s, s.gather4(rows, at + 206), 1));
    unrolled!(for half in [0, 1] {
        let low = [run(s, sink, rows, at + half * 64), run(s, sink, rows, at + half * 64 + 32)];
        let high = run(s, sink, rows, at + 128 + half * 32);
        unrolled!(for quarter in [0, 1, 2, 3] {
            let low = &low[quarter % 2];
            let pair = s.shl(scales[half * 2 + quarter / 2], 16 - quarter % 2 * 16);
            sink.take(
                half * 4 + quarter,
                &Blocks::halves(
                    eight!(|i| s.or(
                        byte_fields(s, low[i], 4, quarter / 2, 0),
                        byte_fields(s, high[i], 2, quarter, 4)
                    )),
                    [times(s, d, s.sar(s.shl(pair, 8), 24), 0), times(s, d, s.sar(pair, 24), 0)],
                ),
            );
        });
    });
});

decoder!(Iq4Xs, Coding::Signed { largest: 127 }, |s, tile, at, _, sink| {
    let (first, low) = (s.gather4(&tile.data, at), s.gather4(&tile.data, at + 4));
    let d = f16(s, first, 0);
    unrolled!(for part in [0, 1, 2, 3, 4, 5, 6, 7] {
        let scale = s.or(field(s, low, 4, part), s.shl(field(s, first, 2, 8 + part), 4));
        sink.take(
            part,
            &Blocks::scaled(iq4_codes(s, &tile.data, at + 8 + part * 16), times(s, d, scale, 32)),
        );
    });
});
