// The kernels' argument structs, made from declarations.h.
#pragma once

#include "team.h"

constexpr int PANEL = 2 * LANES;  // output columns that are stored together
constexpr int CHUNK = 16;         // a matrix's in_features are padded to a multiple of this
constexpr int GROUP = 32;         // integer weights that share a scale
constexpr int SUPER_GROUP = 8;    // groups whose byte scales share a float16 one
constexpr int PAGE = 16;          // cache slots that are stored together
constexpr int MAX_HEAD_DIM = 256;
constexpr int64_t LINE = 64;  // bytes of a cache line

#define ENUM(Name, ...) enum Name : int64_t { __VA_ARGS__ };
#define STRUCT(Name, ...) struct Name { __VA_ARGS__ };
#define KERNEL(Name, ...) struct Name { int64_t rows; __VA_ARGS__ }; void run(const Name&, Team&);
#include "declarations.h"

template <class Body>
INLINE void with_dtype(Dtype dtype, Body body) {
  if (dtype == FLOAT32) body(float{});
  else if (dtype == FLOAT16) body(Half{});
  else body(BFloat{});
}

// The halves of Linear, Lookup and MultiplyAdds that depend on the instructions for integers.
void multiply_integers(const Linear&, Team&);
void look_up_integers(const Lookup&, Team&);
void add_integer_products(const MultiplyAdds&, Team&);
