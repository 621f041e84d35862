// What every shader but those of products is told, and where a step's rows stand. Twins are in `src/params.rs`.

layout(push_constant) uniform Step {
  uvec2 origin;
  // `task` describes the work, and is the same in every step.
  u64 frame, constants, workspace, task;
  // The step's rows, and the byte of the frame at which values with a row for each output begin.
  uint tokens, outputs, results;
  // Each shader says what it keeps here.
  uint n[3];
} p;

// The address of a `Ref`. Its top bits tell a param from a value of tokens or of outputs, and 0 is none.
u64 resolve(uint ref) {
  uint kind = ref >> 30, bytes = ref << 2;
  return kind == 1 ? p.constants + bytes : p.frame + (kind == 2 ? bytes * p.tokens : p.results + bytes * p.outputs);
}

u64 row_of(uint ref, uint row, uint width) { return resolve(ref) + 4 * row * width; }

// The frame begins with one for each row.
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Place {
  // The sequence's windows and cells, and the addresses of its pages.
  u64 block, pages;
  // The row's position, and those that its sequence has in this step.
  uint position, start, end;
  // In place `i`: the row of output `i`, and the first row of sequence `i`.
  uint picked, first_row;
};

Place place_of(uint row) { return Place(p.frame + 48 * row); }

// The row of a position: in the step, or before it in the window that begins `offset` floats into the block.
u64 recent(uint row, uint ref, uint width, uint offset, uint depth, uint position) {
  Place place = place_of(row);
  u64 in_step = row_of(ref, row + position - place.position, width), kept = place.block + 4 * (offset + position % depth * width);
  return position >= place.start ? in_step : kept;
}

// An entry of the log that begins `offset` bytes into each page, and has one for `1 << shift` positions.
u64 log_entry(uint row, uint offset, uint shift, uint bytes, uint entry) {
  uint per_page = 8 - shift;
  return Address(place_of(row).pages + 8 * (entry >> per_page)).at + (offset + (entry & ((1u << per_page) - 1)) * bytes);
}
