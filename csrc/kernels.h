// The kernels' argument structs, made from declarations.h.
#pragma once

#include "team.h"

constexpr int PANEL = 2 * LANES;  // output columns that are stored together
constexpr int CHUNK = 16;         // inputs that a matmul's inner loop takes at a time
constexpr int GROUP = 32;         // integer weights that share a scale
constexpr int SUPER_GROUP = 8;    // groups whose byte scales share a float16 one
constexpr int PAGE = 16;          // cache slots that are stored together
constexpr int MAX_HEAD_DIM = 512;
constexpr int MAX_CONV_SIZE = 16;
constexpr int64_t LINE = 64;             // bytes of a cache line
constexpr int INTO_L1 = 3, INTO_L2 = 2;  // the localities of __builtin_prefetch

#define ENUM(Name, ...) enum Name : int64_t { __VA_ARGS__ };
#define STRUCT(Name, ...) struct Name { __VA_ARGS__ };
#define KERNEL(Name, ...) struct Name { int64_t rows; __VA_ARGS__ }; void run(const Name&, Team&);
#include "declarations.h"

// The inputs that a matrix of floats has room for.
inline int64_t padded_features(const Matrix& matrix) { return ceil_div(matrix.in_features, GROUP) * GROUP; }

template <class Body>
INLINE void with_dtype(Dtype dtype, Body body) {
  if (dtype == FLOAT32) body(float{});
  else if (dtype == FLOAT16) body(Half{});
  else body(BFloat{});
}

class Rows;
void multiply(const Rows&, Team&);

// The halves of that, Lookup and MultiplyAdds that depend on the instructions for integers.
void multiply_integers(const Rows&, Team&);
void look_up_integers(const Lookup&, Team&);
void add_integer_products(const MultiplyAdds&, Team&);
