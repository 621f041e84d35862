// Ops that write a log, or combine a row with those just before it.

// The nearest f16, saturating. `packHalf2x16` may round in any way.
uint to_half(float x) {
  uint bits = floatBitsToUint(x), size = bits & 0x7fffffffu, code;
  if (size >= 0x7f800000u) {
    code = size > 0x7f800000u ? 0x7e00 : 0x7c00;
  } else if (size < 0x38800000u) {
    code = uint(roundEven(abs(x) * 16777216.0));
  } else {
    code = min((size - 0x38000000u + 0xfff + (size >> 13 & 1)) >> 13, 0x7bff);
  }
  return bits >> 31 << 15 | code;
}

// n: the log's offset in a page, the logarithm of its stride, and the bytes of a value.
void store() {
  uint position = place_of(row).position;
  if ((position + 1 & (1u << op.n1) - 1) != 0) return;
  u64 entry = log_entry(row, op.n0, op.n1, op.width * op.n2, position >> op.n1);
  EACH_COLUMN {
    if (op.n2 == 4) {
      FLOAT(entry, col) = FLOAT(a, col);
    } else {
      Pair(entry + 2 * col).at = uint16_t(to_half(FLOAT(a, col)));
    }
  }
}

// For the rest, n begins with the offset of the window of `a` in a block, and its depth.
float earlier(uint position, uint col) { return FLOAT(recent(row, op.a, op.a_width, op.n0, op.n1, position), col); }

// n: then the taps and the dilation. `c` is the kernel.
void conv() {
  uint position = place_of(row).position;
  EACH_COLUMN {
    float sum = 0.0;
    for (uint tap = 0; tap < op.n2; tap++) {
      uint back = (op.n2 - 1 - tap) * op.n3;
      if (back <= position) sum = fma(earlier(position - back, col), FLOAT(resolve(op.c), col * op.n2 + tap), sum);
    }
    FLOAT(result, col) = sum;
  }
}

// n: then the stride, and if there are gates `b` with a bias `c`, the offset and depth of their window.
void pool() {
  uint stride = op.n2, end = place_of(row).position + 1, group = end - stride, own_channels = op.a_width - op.width;
  uint first = end % stride != 0 ? end : own_channels != 0 && group != 0 ? group - stride : group;
  EACH_COLUMN {
    // The softmax is kept up as the positions go by. Without gates, all weigh the same.
    float most = -INFINITY, sum = 0.0, pooled = 0.0;
    ROLLED for (uint start = first; start < end; start += AHEAD) {
      vec3 read[AHEAD];
      UNROLL for (uint j = 0; j < AHEAD; j++) {
        uint source = min(start + j, end - 1), channel = col + (source < group ? 0 : own_channels);
        read[j] = vec3(earlier(source, channel), 0, 0);
        if (op.b == 0) continue;
        read[j].y = FLOAT(recent(row, op.b, op.a_width, op.n3, op.n4, source), channel);
        read[j].z = FLOAT(resolve(op.c), rest(source, stride) * op.a_width + channel);
      }
      UNROLL for (uint j = 0; j < AHEAD; j++) {
        if (start + j >= end) continue;
        float gate = read[j].y + read[j].z, next = larger(most, gate);
        float old = exponential(most - next), weight = exponential(gate - next);
        most = next, sum = fma(sum, old, weight), pooled = fma(read[j].x, weight, pooled * old);
      }
    }
    FLOAT(result, col) = first == end ? 0.0 : pooled / sum;
  }
}
