// The kernels and their arguments. Every field is 8 bytes wide, `rows` comes first, and
// kernels/cpu/backend.py passes them in this order. Activations are contiguous float32 rows.
#pragma once

#include "team.h"

constexpr int PANEL = 2 * LANES;  // output columns that are stored together
constexpr int CHUNK = 16;         // a matrix's depth is padded to a multiple of this
constexpr int BLOCK = 32;         // depths of integer weights that share a scale
constexpr int PAGE = 16;          // cache slots that are stored together
constexpr int MAX_HEAD_DIM = 256;

// The order of ACTIVATIONS in kernels/interface.py.
enum Activation : int64_t { IDENTITY, SILU, GELU, GELU_TANH, RELU, TANH };

struct Matrix {
  const void* weights;  // an even number of panels: see kernels/cpu/packing.py
  Dtype dtype;
  int64_t panels, depth, width;
  const float* bias;      // in panel order, or null
  Activation activation;  // applied before the residual
  int64_t gated;          // a panel holds gate then up columns, and gives activation(gate) * up
  // For integer weights. Scales and zeros are [panel][block][PANEL].
  int64_t blocks;
  const void* scales;
  Dtype scale_dtype;
  const Half* zeros;     // or null, if all are the middle value
  const int32_t* order;  // the input at each place in the blocks, or -1; null if they lie in order
};

struct Linear {
  int64_t rows;
  Matrix matrix;      // with no weights, it gives zeros
  int64_t allow_low_precision;  // activations may be rounded, to bfloat16 or to bytes
  const float* input;
  int64_t input_stride;
  float* staging;  // room for the input, as the product reads it
  float* output;
  int64_t output_stride;
  const float* added;     // before the activation, or null
  const float* residual;  // after it, or null
  // With choices, [rows][picks], each has an output, and only those that equal `choice` are computed.
  const int32_t* choices;
  int64_t top_k, choice;
  int64_t split;  // each pick has an input too
};

// An adapter's two matrices, as strips of LANES outputs: see kernels/cpu/lora.py.
struct Update {
  const void* weights;   // or null, to give zeros
  const int64_t* bands;  // for each strip of the second matrix, the first input that it reads and their number
  int64_t strips;        // of the first matrix
  double scale;
};

struct LowRank {
  static constexpr int UPDATES = 4;
  int64_t rows;
  const float* input;
  int64_t depth;
  float* output;
  int64_t width;
  Dtype dtype;
  const int32_t* choices;  // or null, if all are 0. The call whose `first` is 0 gives zeros for -1
  int64_t first, count;    // the choices that `updates` stand for
  Update updates[UPDATES];
};

struct Lookup {
  int64_t rows;
  Matrix matrix;
  const int64_t* ids;
  float* output;
};

struct Route {
  int64_t rows;
  const float* logits;
  int64_t count, top_k, normalise;
  int32_t* choices;
  float* routing_weights;
};

struct MoeCombine {
  int64_t rows;
  const float* input;  // [rows][picks][width]
  int64_t width;
  const float* routing_weights;
  int64_t top_k;
  const float* residual;  // or null
  float* output;
};

struct Norm {
  int64_t rows;
  const float* input;
  int64_t width;
  const float* weight;
  const float* bias;  // with one it is a layer norm, which centres the row; without, an RMS norm
  double epsilon;
  const float* residual;  // or null
  float* output;
};

struct AddRows {
  int64_t rows;
  const float* input;
  int64_t width;
  const float* table;
  const int32_t* indices;
  float* output;
};

struct RotaryAngles {
  int64_t rows;
  const int32_t* positions;
  const float* frequencies;
  int64_t count;
  double scale;
  float* output;  // a row is `count` cosines, then `count` sines
};

struct Attention {
  int64_t rows;
  const float* qkv;  // a row is the query heads, then the key heads, then the value heads
  const float* angles;
  int64_t rotary_dim;      // the dimensions of a head that rotate
  const float* norms;  // weights for the RMS norms of query heads, then of key heads; or null
  double epsilon;
  int64_t heads, kv_heads, head_dim;
  double scale;
  int64_t window;  // or 0
  double softcap;  // or 0
  // For each page and KV head: keys [padded head_dim][PAGE], then values [PAGE][padded head_dim].
  void* cache;
  Dtype dtype;
  int64_t allow_low_precision;  // queries and weights may be rounded to bfloat16
  int64_t page_stride;
  const int32_t* indices;  // each row's index in its sequence
  const int32_t* visible;  // how many of its sequence's slots it attends to
  const int32_t* tables;   // where each row's sequence starts in `pages`
  const int32_t* pages;
  float* partials;  // room for results by segment, when threads share a context
  int64_t partial_floats;
  float* output;
};

struct Draw {
  double temperature, top_k, top_p, min_p, uniform;
};

struct Sample {
  int64_t rows;
  float* logits;  // left divided by the temperature, and -inf where filtered out
  int64_t vocabulary;
  const Draw* draws;
  int64_t* tokens;  // -1 where a row has NaN or nothing above -inf
};

struct Score {
  int64_t rows;
  const float* logits;
  int64_t vocabulary;
  int64_t given, top;
  int64_t normalise;
  int64_t* ids;  // [rows][given + top]: the first are passed in, the likeliest are filled in
  float* values;
  int64_t* ranks;
};

// Hardware ceilings, for benchmarks. `rows` tasks each leave one float in `output`.
struct ReadMemory {
  int64_t rows;
  const float* input;
  int64_t width;
  float* output;
};

struct MultiplyAdds {
  int64_t rows;
  int64_t count;  // of scalar multiply-adds in each task
  Dtype dtype;    // by the instructions that meet such weights, when they may round
  float* output;
};

void run(const Linear&, Team&);
void run(const LowRank&, Team&);
void run(const Lookup&, Team&);
void run(const Route&, Team&);
void run(const MoeCombine&, Team&);
void run(const Norm&, Team&);
void run(const AddRows&, Team&);
void run(const RotaryAngles&, Team&);
void run(const Attention&, Team&);
void run(const Sample&, Team&);
void run(const Score&, Team&);
void run(const ReadMemory&, Team&);
void run(const MultiplyAdds&, Team&);

// The halves of Linear, Lookup and MultiplyAdds that depend on the instructions for integers.
void multiply_integers(const Linear&, Team&);
void look_up_integers(const Lookup&, Team&);
void add_integer_products(const MultiplyAdds&, Team&);
