// The choice of experts.

void softmax() {
  float most = -INFINITY;
  EACH_COLUMN most = larger(most, FLOAT(a, col));
  most = team_max(most);
  if (THREAD % 8 == 0) centres[THREAD / 8] = most;
  barrier();
  for (uint i = 0; i < THREADS / 8; i++) most = larger(most, centres[i]);
  EACH_COLUMN FLOAT(result, col) = exponential(FLOAT(a, col) - most);
  meet();
  sum_groups(VALUES, result, result, to, 1);
  meet();
  EACH_COLUMN FLOAT(result, col) /= sums[0];
}

shared uint ranks[SPARE];

// How many of the first `count` in `ranks`, whose ids begin at `first`, are chosen before this one.
uint beaten_by(uint rank, uint id, uint first, uint count) {
  uint better = 0;
  ROLLED for (uint start = 0; start < count; start += 8 * AHEAD) {
    UNROLL for (uint j = 0; j < 8 * AHEAD; j++) {
      uint i = start + j, other = ranks[i];
      better += uint(i < count) & (uint(other > rank) | uint(other == rank) & uint(first + i < id));
    }
  }
  return better;
}

// Each score counts those that beat it, which gives its place.
void top_k() {
  ROLLED for (uint start = 0; start < op.a_width; start += THREADS) {
    uint id = start + THREAD, rank = rank_of(FLOAT(a, min(id, op.a_width - 1))), place = 0;
    ROLLED for (uint first = 0; first < op.a_width; first += SPARE) {
      uint count = min(SPARE, op.a_width - first);
      barrier();
      ROLLED for (uint i = THREAD; i < count; i += THREADS) ranks[i] = rank_of(FLOAT(a, first + i));
      barrier();
      if (id < op.a_width) place += beaten_by(rank, id, first, count);
    }
    if (id < op.a_width && place < op.width) WORD(result, place) = id;
  }
}

// n: the groups, those kept, and the scores that judge one.
void best_groups() {
  uint size = op.width / op.n0;
  ROLLED for (uint group = THREAD; group < op.n0; group += THREADS) {
    float first = -INFINITY, second = first;
    for (uint i = 0; i < size; i++) {
      float score = FLOAT(a, group * size + i);
      if (rank_of(score) > rank_of(first)) {
        second = first, first = score;
      } else if (rank_of(score) > rank_of(second)) {
        second = score;
      }
    }
    ranks[group] = rank_of(op.n2 == 2 ? first + second : first);
  }
  barrier();
  EACH_COLUMN FLOAT(result, col) = beaten_by(ranks[col / size], col / size, 0, op.n0) < op.n1 ? FLOAT(a, col) : -INFINITY;
}

// n: whether to normalise. f: the scale. `b` is the ids.
void weigh() {
  float divisor = 1e-20;
  // lavapipe makes the reads of a loop once more after its end, so what lies past the ids must do no harm.
  for (uint i = 0; i < op.width; i++) divisor += FLOAT(a, min(WORD(b, i), op.a_width - 1));
  EACH_COLUMN FLOAT(result, col) = FLOAT(a, WORD(b, col)) / (op.n0 != 0 ? divisor : 1.0) * op.f0;
}
