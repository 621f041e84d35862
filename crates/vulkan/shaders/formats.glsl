// A block of 32 weights of each format. `forebay_format` describes the layouts.

// In the order of `format_number` in `src/kernels.rs`.
const uint F32 = 0, F16 = 1, BF16 = 2, FP8 = 3, FP4 = 4, NVFP4 = 5, MXFP4 = 6, Q8_0 = 7, Q5_0 = 8, Q4_K = 9, Q5_K = 10,
           Q6_K = 11, Q4_0 = 12, Q4_1 = 13, Q5_1 = 14, IQ4_NL = 15, Q2_K = 16, Q3_K = 17, IQ4_XS = 18, IQ1_S = 19,
           IQ1_M = 20, IQ2_XXS = 21, IQ2_XS = 22, IQ2_S = 23, IQ3_XXS = 24, IQ3_S = 25;

layout(constant_id = 3) const uint FORMAT = F32;
// The weights and the bytes in a unit.
layout(constant_id = 4) const uint UNIT = 1;
layout(constant_id = 5) const uint BYTES = 4;
// Whether each 16 weights have their own scale, and whether there are minimums.
layout(constant_id = 6) const bool HALVES = false;
layout(constant_id = 7) const bool MINIMUM = false;
// Whether rows of weights and of activations are whole blocks, and so aligned.
layout(constant_id = 8) const bool WHOLE = true;

// The word at which each codebook begins, as `codebooks` in `src/kernels.rs` lays them out.
const uint IQ4_LEVELS = 0, IQ1_GRID = 4, IQ2_XXS_GRID = IQ1_GRID + 4096, IQ2_XS_GRID = IQ2_XXS_GRID + 512,
           IQ2_S_GRID = IQ2_XS_GRID + 1024, IQ3_XXS_GRID = IQ2_S_GRID + 2048, IQ3_S_GRID = IQ3_XXS_GRID + 256;

struct Block {
  // The signed codes of each half.
  uvec4 low, high;
  vec2 scales, minimums;
};

// The matrix, and the offset of the unit that is being decoded.
u64 matrix;
uint unit;

// For each byte of IQ4, the levels of its nibbles, 16 bits apart. Other shared arrays must stay aligned to 16 bytes.
const bool IQ4 = FORMAT == IQ4_NL || FORMAT == IQ4_XS;
shared uint levels[IQ4 ? 256 : 4];

// All threads must call it.
void open_matrix(u64 address) {
  matrix = address;
  if (!IQ4) return;
  for (uint i = THREAD; i < 256; i += THREADS) {
    u64 table = p.codebooks + 4 * IQ4_LEVELS;
    levels[i] = uint(Byte(table + i % 16).at) | uint(Byte(table + i / 16).at) << 16;
  }
  barrier();
}

uint byte_at(uint i) { return uint(Byte(matrix + (unit + i)).at); }
uint pair_at(uint i) { return uint(Pair(matrix + (unit + i)).at); }
float half_at(uint i) { return unpackHalf2x16(pair_at(i)).x; }
// Item `index` of a sequence of items of 1, 2 or 4 bits.
uint field(uint i, uint bits, uint index) { return byte_at(i + index * bits / 8) >> (index * bits % 8) & ((1u << bits) - 1); }

// Where units are a multiple of 4 or 16 bytes, so is every `i`.
uint word_at(uint i) { return BYTES % 4 == 0 ? Word(matrix + (unit + i)).at : pair_at(i) | pair_at(i + 2) << 16; }

uint funnel(uint low, uint high, uint shift) { return uint(packUint2x32(uvec2(low, high)) >> shift); }

// Sixteen of 32 bytes, from `at % 16`.
uvec4 within(uvec4 a, uvec4 b, uint at) {
  bool far = (at & 8) != 0, odd = (at & 4) != 0;
  uvec4 w = far ? uvec4(a.zw, b.xy) : a;
  uvec2 rest = far ? b.zw : b.xy;
  w = odd ? uvec4(w.yzw, rest.x) : w;
  uint shift = at % 4 * 8, last = odd ? rest.y : rest.x;
  return uvec4(funnel(w.x, w.y, shift), funnel(w.y, w.z, shift), funnel(w.z, w.w, shift), funnel(w.w, last, shift));
}

// Sixteen bytes. It may read sixteen too far, which `Cursor` allows for.
uvec4 words_at(uint i) {
  uint at = unit + i;
  if (BYTES % 16 == 0) return Word4(matrix + at).at;
  if (BYTES % 8 == 0) return uvec4(Word2(matrix + at).at, Word2(matrix + at + 8).at);
  if (BYTES % 4 == 0) return uvec4(WORD(matrix + at, 0), WORD(matrix + at, 1), WORD(matrix + at, 2), WORD(matrix + at, 3));
  u64 first = matrix + (at & ~15u);
  return within(Word4(first).at, Word4(first + 16).at, at);
}

float e8m0(uint code) { return uintBitsToFloat(max(code << 23, 1u << 22)); }

// Four E4M3, each as an f16 that is 256 times too small.
vec4 e4m3(uint codes) {
  vec2 even = unpackHalf2x16((codes & 0x007f007fu) << 7 | (codes & 0x00800080u) << 8);
  vec2 odd = unpackHalf2x16((codes & 0x7f007f00u) >> 1 | (codes & 0x80008000u));
  bool finite = (((codes & 127 * ONES) + ONES) & 128 * ONES) == 0;
  return vec4(even.x, odd.x, even.y, odd.y) * (finite ? 256.0 : uintBitsToFloat(0x7fc00000u));
}

// An entry of a plane of F32, BF16 or E8M0.
float plane_scale(uint plane, uint index) {
  if (p.scale_bytes == 4) return FLOAT(matrix + plane, index);
  if (p.scale_bytes == 2) return uintBitsToFloat(uint(Pair(matrix + (plane + 2 * index)).at) << 16);
  return e8m0(uint(Byte(matrix + (plane + index)).at));
}

// Subtracts from each byte, none of which is above 127.
uvec4 less(uvec4 codes, uint offset) { return (codes + (128 - offset) * ONES) ^ 128 * ONES; }
// Sixteen bits, one in each byte.
uvec4 spread(uint bits) { return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15u) * 0x00204081u & ONES; }
// Negates the bytes that have a 1 in `signs`.
uvec4 negated(uvec4 sizes, uvec4 signs) { return ((sizes ^ signs * 127u) + signs) ^ signs << 7; }

// Twice the E2M1 in each nibble: 0, 1, 2, 3, 4, 6, 8 or 12, and a sign. The low nibbles make the first half. This bounds
// products of FP4, so all eight of a word are worked on together, as the four lowest bits of their codes and a sign.
Block fp4(uvec4 words, vec2 scales) {
  const uint EACH = 0x11111111u;
  uvec4 m = words & 7 * EACH, sizes = m + (words & (words >> 2 & EACH) * 3u) + ((m + EACH) >> 2 & 2 * EACH);
  uvec4 negative = (words & m + 7 * EACH & 8 * EACH) >> 3, signs = negative * 15u, bits = (sizes ^ signs) + negative;
  return Block(bits & 15 * ONES | signs << 4 & 240 * ONES, bits >> 4 & 15 * ONES | signs & 240 * ONES, scales * 0.5, vec2(0));
}

// Exchanges the bits of `mask` with those `distance` above them.
uvec4 swapped(uvec4 x, uint mask, uint distance) {
  uvec4 change = (x ^ x >> distance) & mask;
  return x ^ change ^ change << distance;
}

// Of nibbles in sequence. They are moved so that each word's first four are its low ones.
Block fp4_in_sequence(uvec4 words, vec2 scales) {
  Block b = fp4(swapped(swapped(words, 0x0000ff00u, 8), 0x00f000f0u, 4), scales);
  return Block(uvec4(b.low.x, b.high.x, b.low.y, b.high.y), uvec4(b.low.z, b.high.z, b.low.w, b.high.w), b.scales, vec2(0));
}

Block split(uvec4 bytes, float scale) { return Block(bytes & 15 * ONES, bytes >> 4 & 15 * ONES, vec2(scale), vec2(0)); }

Block iq4(uvec4 bytes, float scale) {
  uvec4 a, b;
  UNROLL for (uint i = 0; i < 4; i++) {
    a[i] = levels[bytes[i] & 255] | levels[bytes[i] >> 8 & 255] << 8;
    b[i] = levels[bytes[i] >> 16 & 255] | levels[bytes[i] >> 24] << 8;
  }
  return Block(a & 0xffffu | b << 16, a >> 16 | b & 0xffff0000u, vec2(scale), vec2(0));
}

// Formats whose unit is one block. `index` counts blocks from the matrix's start.
Block small(uint index) {
  if (FORMAT == FP4 || FORMAT == NVFP4) {
    uvec4 bytes = words_at(0);
    vec2 scales = FORMAT == FP4 ? vec2(e8m0(uint(Byte(matrix + (p.scales + index)).at)))
                                : e4m3(uint(Pair(matrix + (p.scales + 2 * index)).at)).xy * Float(matrix + p.factor).at;
    return fp4_in_sequence(bytes, scales);
  }
  if (FORMAT == Q8_0) {
    u64 first = matrix + (unit + 2 & ~15u);
    uvec4 middle = Word4(first + 16).at;
    return Block(within(Word4(first).at, middle, unit + 2), within(middle, Word4(first + 32).at, unit + 2), vec2(half_at(0)), vec2(0));
  }
  uvec4 bytes = words_at(BYTES - 16);
  if (FORMAT == MXFP4) return fp4(bytes, vec2(e8m0(byte_at(0))));
  if (FORMAT == IQ4_NL) return iq4(bytes, half_at(0));
  Block b = split(bytes, half_at(0));
  const bool FIFTH = FORMAT == Q5_0 || FORMAT == Q5_1;
  if (FIFTH) {
    uint fifth = word_at(MINIMUM ? 4 : 2);
    b.low |= spread(fifth) << 4, b.high |= spread(fifth >> 16) << 4;
  }
  if (MINIMUM) {
    b.minimums = vec2(-half_at(2));
  } else {
    b.low = less(b.low, FIFTH ? 16 : 8), b.high = less(b.high, FIFTH ? 16 : 8);
  }
  return b;
}

// Each 32 bytes from byte `i` serve four parts, the first in their lowest bits.
uvec4 bit_pairs(uint i, uint part) { return words_at(i + part / 4 * 32) >> (part % 4 * 2) & 3 * ONES; }

// Formats of 256 weights with a code for each.
Block nested(uint part) {
  Block b = Block(uvec4(0), uvec4(0), vec2(0), vec2(0));
  uvec2 groups = part * 2 + uvec2(0, 1);
  if (FORMAT == Q4_K || FORMAT == Q5_K) {
    uvec4 head = words_at(0);
    uvec2 six = part < 4 ? head.yz & 63 * ONES : (uvec2(head.w, head.w >> 4) & 15 * ONES) | (head.yz >> 2 & 48 * ONES);
    vec2 both = unpackHalf2x16(head.x) * vec2(six >> (part % 4 * 8) & 255u);
    uint at = (FORMAT == Q5_K ? 48 : 16) + part / 2 * 32, shift = part % 2 * 4;
    b = Block(words_at(at) >> shift & 15 * ONES, words_at(at + 16) >> shift & 15 * ONES, both.xx, both.yy);
    if (FORMAT == Q5_K) b.low |= (words_at(16) >> part & ONES) << 4, b.high |= (words_at(32) >> part & ONES) << 4;
  } else if (FORMAT == Q2_K) {
    uvec2 both = uvec2(pair_at(part * 2)) >> uvec2(0, 8) & 255u;
    vec2 factors = unpackHalf2x16(word_at(80));
    b = Block(bit_pairs(16, part), bit_pairs(32, part), factors.x * vec2(both & 15u), factors.y * vec2(both >> 4));
  } else if (FORMAT == Q3_K) {
    uvec2 low = uvec2(pair_at(96 + groups.x % 8)) >> (uvec2(0, 8) + groups / 8 * 4) & 15u;
    uvec2 high = uvec2(pair_at(104 + groups.x % 4)) >> (uvec2(0, 8) + groups / 4 * 2) & 3u;
    b.low = less(bit_pairs(32, part) | (words_at(0) >> part & ONES) << 2, 4);
    b.high = less(bit_pairs(48, part) | (words_at(16) >> part & ONES) << 2, 4);
    b.scales = half_at(108) * vec2(ivec2(low | high << 4) - 32);
  } else if (FORMAT == Q6_K) {
    uint at = part / 4 * 64 + part % 2 * 32, shift = part % 4 / 2 * 4;
    int scales = int(pair_at(192 + part * 2));
    b.low = less(words_at(at) >> shift & 15 * ONES | bit_pairs(128, part) << 4, 32);
    b.high = less(words_at(at + 16) >> shift & 15 * ONES | bit_pairs(144, part) << 4, 32);
    b.scales = half_at(208) * vec2(bitfieldExtract(scales, 0, 8), bitfieldExtract(scales, 8, 8));
  } else {
    b = iq4(words_at(8 + part * 16), half_at(0) * float(int(field(4, 4, part) | field(2, 2, part) << 4) - 32));
  }
  return b;
}

uvec4 bytes_of(uint word) { return uvec4(word) >> uvec4(0, 8, 16, 24) & 255u; }
vec2 odd(uvec2 scales) { return vec2(2 * scales + 1); }

// Two runs of eight, or four runs of four.
uvec4 eights(uint grid, uvec2 i) {
  return uvec4(Word2(p.codebooks + (4 * grid + 8 * i.x)).at, Word2(p.codebooks + (4 * grid + 8 * i.y)).at);
}
uvec4 fours(uint grid, uvec4 i) {
  u64 at = p.codebooks + 4 * grid;
  return uvec4(WORD(at, i.x), WORD(at, i.y), WORD(at, i.z), WORD(at, i.w));
}

// Seven signs for each run of eight. The eighth makes the number of negative weights even.
uint with_parity(uvec4 sevens) {
  uvec4 signs = sevens & 127u | (uvec4(bitCount(sevens & 127u)) & 1u) << 7;
  return signs.x | signs.y << 8 | signs.z << 16 | signs.w << 24;
}

// IQ1's levels are -8, 0 and 8, and move by 1: down where `down` is 1.
uvec4 shifted(uvec4 codes, uvec4 down) { return ((codes ^ 128 * ONES) + ONES - down * (2 * ONES)) ^ 128 * ONES; }

// Formats of 256 weights in which an index picks a run from a grid.
Block gridded(uint part) {
  Block b = Block(uvec4(0), uvec4(0), vec2(0), vec2(0));
  const uvec4 RUNS = uvec4(0, 1, 2, 3);
  if (FORMAT == IQ1_S || FORMAT == IQ1_M) {
    uint word = pair_at((FORMAT == IQ1_S ? 34 : 32) + part * 2);
    uvec4 high = uvec4(word) >> RUNS * (FORMAT == IQ1_S ? 3 : 4), down = FORMAT == IQ1_S ? uvec4(word >> 15) : high >> 3 & 1u;
    uvec4 i = bytes_of(word_at((FORMAT == IQ1_S ? 2 : 0) + part * 4)) | (high & 7u) << 8;
    b.low = shifted(eights(IQ1_GRID, i.xy), down.xxyy), b.high = shifted(eights(IQ1_GRID, i.zw), down.zzww);
    if (FORMAT == IQ1_S) {
      b.scales = half_at(0) * odd(uvec2(word >> 12 & 7)) * 0.125;
    } else {
      uint first = word_at(48), second = word_at(52);
      uint factor = (first >> 12 & 15) | (first >> 28) << 4 | (second >> 12 & 15) << 8 | (second >> 28) << 12;
      uvec2 scales = uvec2(pair_at(48 + part / 2 * 2)) >> (part % 2 * 6 + uvec2(0, 3)) & 7u;
      b.scales = unpackHalf2x16(factor).x * odd(scales) * 0.125;
    }
    return b;
  }
  uint signs;
  uvec2 scales;
  if (FORMAT == IQ3_XXS || FORMAT == IQ3_S) {
    uvec4 first = bytes_of(word_at(2 + part * 8)), second = bytes_of(word_at(6 + part * 8));
    if (FORMAT == IQ3_S) {
      uvec4 high = uvec4(byte_at(66 + part)) >> RUNS;
      first |= (high & 1u) << 8, second |= (high & 16u) << 4;
      signs = word_at(74 + part * 4), scales = uvec2(field(106, 4, part));
    } else {
      uint word = word_at(66 + part * 4);
      signs = with_parity(uvec4(word) >> RUNS * 7), scales = uvec2(word >> 28);
    }
    const uint GRID = FORMAT == IQ3_S ? IQ3_S_GRID : IQ3_XXS_GRID;
    b.low = fours(GRID, first), b.high = fours(GRID, second);
  } else {
    uvec4 i;
    if (FORMAT == IQ2_XXS) {
      uint word = word_at(6 + part * 8);
      i = bytes_of(word_at(2 + part * 8)), signs = with_parity(uvec4(word) >> RUNS * 7), scales = uvec2(word >> 28);
    } else if (FORMAT == IQ2_XS) {
      uvec4 words = uvec2(word_at(2 + part * 8), word_at(6 + part * 8)).xxyy >> uvec4(0, 16, 0, 16);
      i = words & 511u, signs = with_parity(words >> 9), scales = uvec2(byte_at(66 + part)) >> uvec2(0, 4) & 15u;
    } else {
      i = bytes_of(word_at(2 + part * 4)) | (uvec4(byte_at(66 + part)) >> RUNS * 2 & 3u) << 8;
      signs = word_at(34 + part * 4), scales = uvec2(byte_at(74 + part)) >> uvec2(0, 4) & 15u;
    }
    const uint GRID = FORMAT == IQ2_XXS ? IQ2_XXS_GRID : FORMAT == IQ2_XS ? IQ2_XS_GRID : IQ2_S_GRID;
    b.low = eights(GRID, i.xy), b.high = eights(GRID, i.zw);
  }
  b.low = negated(b.low, spread(signs)), b.high = negated(b.high, spread(signs >> 16));
  b.scales = half_at(0) * odd(scales) * (FORMAT == IQ3_S ? 1.0 : FORMAT == IQ3_XXS ? 0.25 : 0.125);
  return b;
}

// Block `index` of a row. Of a float format, it holds only FP8's scale.
Block decode(uint row, uint index) {
  if (FORMAT <= FP8) {
    float scale = 1.0;
    if (FORMAT == FP8) {
      bool tiled = p.scales != 0;
      scale = plane_scale(tiled ? p.scales : p.factor, tiled ? row / 128 * ceiling(COLS, 128) + index / 4 : 0);
    }
    return Block(uvec4(0), uvec4(0), vec2(scale), vec2(0));
  }
  uint units = row * (COLS / UNIT) + index * 32 / UNIT;
  unit = p.data + units * BYTES;
  if (UNIT == 32) return small(units);
  if (FORMAT <= IQ4_XS) return nested(index % 8);
  return gridded(index % 8);
}

vec4 signed_bytes(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }

vec2 pair_of(uint word) { return FORMAT == F16 ? unpackHalf2x16(word) : uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u)); }

// Eight weights of a row from `col`, a multiple of 8 in block `b`. Those past the row's end are 0.
mat2x4 weights(Block b, uint row, uint col) {
  if (FORMAT > FP8) {
    bool second = col % 32 >= 16;
    uvec4 codes = second ? b.high : b.low;
    uvec2 own = col % 16 == 0 ? codes.xy : codes.zw;
    float scale = second ? b.scales.y : b.scales.x, minimum = second ? b.minimums.y : b.minimums.x;
    return mat2x4(signed_bytes(own.x) * scale - minimum, signed_bytes(own.y) * scale - minimum);
  }
  u64 at = matrix + (p.data + (row * COLS + col) * BYTES);
  if (WHOLE) {
    if (FORMAT == F32) return mat2x4(Float4(at).at, Float4(at + 16).at);
    if (FORMAT == FP8) {
      uvec2 codes = Word2(at).at;
      return mat2x4(e4m3(codes.x) * b.scales.x, e4m3(codes.y) * b.scales.x);
    }
    uvec4 w = Word4(at).at;
    return mat2x4(pair_of(w.x), pair_of(w.y), pair_of(w.z), pair_of(w.w));
  }
  mat2x4 w = mat2x4(0);
  UNROLL for (uint i = 0; i < 8; i++) {
    uint own = col + i < COLS ? i : 0;
    float x = FORMAT == F32   ? FLOAT(at, own)
              : FORMAT == FP8 ? e4m3(uint(Byte(at + own).at)).x * b.scales.x
                              : pair_of(uint(Pair(at + 2 * own).at)).x;
    w[i / 4][i % 4] = col + i < COLS ? x : 0.0;
  }
  return w;
}
