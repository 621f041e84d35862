// The ids of a row's highest scores, in rising order, by a workgroup of 256.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "step.glsl"
#include "selection.glsl"

shared uint counts[256], scanned[256], teams[16], found, wanted;

// The sum of `x` over the threads before this one.
uint before(uint x) {
  barrier();
  scanned[THREAD] = x;
  barrier();
  uint sum = 0;
  for (uint i = THREAD & ~15u; i < THREAD; i++) sum += scanned[i];
  if (THREAD % 16 == 15) teams[THREAD / 16] = sum + x;
  barrier();
  for (uint i = 0; i < THREAD / 16; i++) sum += teams[i];
  return sum;
}

void main() {
  uint entries = visible_entries(), count = TASK.count;
  u64 result = row_of(TASK.result, ROW, count);
  if (entries <= count) {
    for (uint i = THREAD; i < count; i += THREADS) WORD(result, i) = i < entries ? i : NO_ID;
    return;
  }
  // Finds the lowest rank that is chosen, a byte at a time, and how many of that rank are.
  uint lowest = 0, left = count, known = 0;
  ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
    counts[THREAD] = 0;
    barrier();
    for (uint i = THREAD; i < entries; i += THREADS) {
      uint rank = rank_of(FLOAT(LINE, i));
      if ((rank & known) == lowest) atomicAdd(counts[255 - (rank >> shift & 255)], 1);
    }
    barrier();
    uint own = counts[THREAD], higher = before(own);
    if (higher < left && left <= higher + own) found = 255 - THREAD, wanted = left - higher;
    barrier();
    lowest |= found << shift, left = wanted, known |= 255u << shift;
  }
  uint share = ceiling(entries, THREADS), first = THREAD * share, end = min(entries, first + share), above = 0, equal = 0;
  for (uint i = first; i < end; i++) {
    uint rank = rank_of(FLOAT(LINE, i));
    above += rank > lowest ? 1 : 0, equal += rank == lowest ? 1 : 0;
  }
  equal = before(equal);
  uint place = before(above) + min(equal, left);
  for (uint i = first; i < end; i++) {
    uint rank = rank_of(FLOAT(LINE, i));
    if (rank > lowest || (rank == lowest && equal < left)) {
      WORD(result, place) = i;
      place++;
    }
    equal += rank == lowest ? 1 : 0;
  }
}
