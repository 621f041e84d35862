// The matrix products of one weight format, FORMAT.
#include <products/float.cuh>
#include <products/integer.cuh>
#include <products/lone.cuh>
#include <products/tall.cuh>

// The host never launches these for a format of floats.
template <class G, u32 TOKENS>
DEVICE void if_integer(const Product& p) {
  if constexpr (G::GROUP != 0) TOKENS == 1 ? integer_lone<G>(p) : TOKENS == 8 ? integer_few<G>(p) : integer_many<G>(p);
}

KERNEL(integer_one_token, Product, LONE_THREADS, 6) { if_integer<F, 1>(p); }
KERNEL(integer_few_tokens, Product, 256, 2) { if_integer<F, 8>(p); }
KERNEL(integer_many_tokens, Product, 256, 2) { if_integer<F, 64>(p); }
KERNEL(float_one_token, Product, 32, 16) { float_tall<F>(p); }
KERNEL(float_few_tokens, Product, 320, 2) { float_few(p); }
KERNEL(float_many_tokens, Product, 256, 2) { float_many(p); }
KERNEL(transposed, Product, 64, 1) { transposed_product(p); }
