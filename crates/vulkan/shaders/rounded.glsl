// Activations as 8-bit codes. A record holds 256 codes, and then for each 32 their scale and, as two f16, the sums
// of their halves.
const uint RECORD = 320;

uint codes_at(uint block) { return block / 8 * RECORD + block % 8 * 32; }
uint scale_at(uint block) { return block / 8 * RECORD + 256 + block % 8 * 8; }

// A team rounds a block, four activations each. All threads must call it, and those that are `live` write.
void round_block(vec4 x, u64 records, uint block, bool live) {
  // Comparing bits puts NaN above every number.
  uvec4 sizes = floatBitsToUint(x) & 0x7fffffffu;
  uint size = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), lane = THREAD % 8;
  UNROLL for (uint bit = 1; bit < 8; bit *= 2) size = max(size, exchange(size, bit));
  float largest = uintBitsToFloat(size);
  ivec4 codes = ivec4(roundEven(x * (largest > 1e-30 ? 127.0 / largest : 0.0)));
  uint sum = uint(codes.x + codes.y + codes.z + codes.w);
  UNROLL for (uint bit = 1; bit < 4; bit *= 2) sum += exchange(sum, bit);
  vec2 sums = vec2(ivec2(sum, exchange(sum, 4)));
  if (!live) return;
  uvec4 bytes = uvec4(codes) & 255u;
  WORD(records + codes_at(block), lane) = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
  if (lane == 0) Word2(records + scale_at(block)).at = uvec2(floatBitsToUint(largest / 127.0), packHalf2x16(sums));
}
