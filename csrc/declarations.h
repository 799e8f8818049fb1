// Every kernel, declared once. kernels.h makes a struct and a `run` of each, and program.cpp a table and a schema.
// Python reads that schema from the library, and fills the fields by name (kernels/cpu/program.py).
//
// Every field is 8 bytes wide, and one that Python leaves out is zero or null. A kernel also has `rows`, which a
// recorded pass patches for each step. Activations are contiguous float32 rows.

ENUM(Dtype, FLOAT32, FLOAT16, BFLOAT16, BFLOAT12, FP8, INT8, INT6, INT5, INT4, TABLE4, TABLE4_BY16)
ENUM(Activation, IDENTITY, SILU, GELU, GELU_TANH, RELU, TANH, SIGMOID, CLAMPED_GATE, CLAMPED_UP)
ENUM(Offset, SYMMETRIC, ZERO_POINT, MINIMUM)
ENUM(BlockType, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL,
     IQ4_XS, MXFP4)

STRUCT(Matrix,
  void* weights;  // an even number of panels: see kernels/cpu/panels.py
  Dtype dtype;
  int64_t panels, in_features, out_features;
  const float* bias;      // in panel order, or null
  Activation activation;  // applied before the residual
  int64_t gated;          // a panel holds gate then up columns, and gives activation(gate) * up
  // A fused matrix whose parts differ in format is several of these.
  int64_t first_row, first_output;
  int64_t times_output;    // this is the up projection, and the output holds the gate
  uint32_t* exceptions;    // see bfloat12.h
  int64_t group_features;  // the inputs that share a scale: see fp8.h, which also has `groups` and `scales`
  // For integer weights: see codes.h.
  int64_t groups;
  void* scales;
  Dtype scale_dtype;
  Offset offset;
  Half* super_scales;         // if the scales are INT8
  double scale_unit;          // multiplies the super scales
  const uint8_t* table;       // what each of 16 codes stands for, plus 128
  const int32_t* order;       // the input at each place in the groups, or -1; null if they lie in order
  const float* input_scales;  // [groups][GROUP], or null. With them, each group of inputs is scaled and then rotated
)

KERNEL(Linear,
  Matrix matrix;
  int64_t allow_low_precision;  // activations may be rounded, to bfloat16 or to bytes
  const float* input;
  int64_t input_stride;
  float* staging;  // room for the input, as the tile reads it
  float* output;
  int64_t output_stride;
  const float* added;  // before the activation, or null
  int64_t added_stride;
  const float* residual;  // after it, or null; shaped as the output
)

// Each row times each of the experts that it chooses, with one barrier for all.
KERNEL(GroupedMatmul,
  const Matrix* matrices;         // every expert's segments, end to end
  const int32_t* first_segments;  // [experts + 1]
  int64_t experts, allow_low_precision;
  const float* input;
  int64_t input_stride, staged_features;
  float* output;  // [rows][top_k][width]
  int64_t width;
  const int32_t* choices;  // [rows][top_k]
  int64_t top_k;
  int64_t split;  // each choice has an input of its own
)

// Rows of a matrix, widened to float32.
KERNEL(Lookup,
  Matrix matrix;
  const int64_t* ids;
  float* output;
)

// Rows of a checkpoint's tensor.
STRUCT(Part,
  const void* data;
  int64_t rows, stride;  // the stride is in bytes
)

// What a matrix is packed from. In each kernel that takes one, a task is a panel.
STRUCT(Source,
  const Part* parts;
  int64_t row_bytes;
  const int32_t* rows;  // for each column of each panel, its row among all the parts', or -1
)

// Copies elements of 2 or 4 bytes.
KERNEL(Pack,
  Source source;
  int64_t element_bytes, padded_length;
  void* panels;
)

// Packs bfloat16 as BFLOAT12.
KERNEL(Compress,
  Source source;
  Matrix matrix;
  int64_t* exception_count;  // left as the number that it needs, even if that passes `max_exceptions`
  int64_t max_exceptions;
)

// Packs ggml's blocks, with their values unchanged.
KERNEL(PackBlocks,
  Source source;
  Matrix matrix;
  BlockType type;
  int64_t block_bytes, block_groups;
  const uint32_t* grid;  // for IQ2 and IQ3: the codes of its points, four to a word
)

// Rounds floating-point weights.
KERNEL(Quantise,
  Source source;
  Matrix matrix;
  Dtype dtype;
  int32_t* faults;  // for each column of each panel: whether its weights are too large for a scale, or NaN
)

// The sum of the squares of each row of weights.
KERNEL(SumSquares,
  const void* input;
  Dtype dtype;
  int64_t width;
  float* output;
)

// Copies floats, rounding them if the output's type is narrower. `rows` counts the values.
KERNEL(Convert,
  const void* input;
  Dtype input_dtype;
  void* output;
  Dtype output_dtype;
)

// One adapter's two matrices, as strips of LANES outputs: see kernels/cpu/lora.py.
STRUCT(LoraSlot,
  const void* weights;   // or null, to give zeros
  const int64_t* bands;  // for each strip of the second matrix, the first input that it reads and their number
  int64_t strips;        // of the first matrix
  double scale;
)

KERNEL(Lora,
  const float* input;
  int64_t in_features;
  float* output;
  int64_t out_features;
  Dtype dtype;
  const LoraSlot* slots;
  const int32_t* slot_ids;  // for each row; -1 gives zeros. If null, every row takes `slot`
  int64_t slot;
)

KERNEL(Route,
  const float* logits;
  int64_t count, top_k, normalise;
  const float* scales;  // a factor on each column's weight, or null
  int32_t* choices;
  float* routing_weights;
)

KERNEL(MoeCombine,
  const float* input;  // [rows][top_k][width]
  int64_t width;
  const float* routing_weights;
  int64_t top_k;
  const float* residual;  // or null
  float* output;
)

KERNEL(Norm,
  const float* input;
  int64_t width;
  const float* weight;
  const float* bias;  // with one it is a layer norm, which centres the row; without, an RMS norm
  double epsilon;
  const float* residual;  // or null
  float* output;
)

// activation(input * scale) * factor * times + plus
KERNEL(Elementwise,
  const float* input;
  int64_t width;
  double scale, factor;
  Activation activation;
  const float* times;  // or null
  const float* plus;   // or null
  float* output;
)

KERNEL(TakeColumns,
  const float* input;
  int64_t input_stride, first, width;
  float* output;
)

KERNEL(AddRows,
  const float* input;
  int64_t width;
  const float* table;
  const int32_t* indices;
  float* output;
)

// See Kernels.steer and RowEdits in kernels/interface.py.
KERNEL(Steer,
  const float* input;
  int64_t width, layer;
  const float* vectors;
  const float* factors;
  const int32_t* offsets;
  const int32_t* page_table;
  float* output;
)

KERNEL(RotaryAngles,
  const int32_t* positions;
  const int32_t* heights;  // a row's positions on two further axes, if there are `axes`
  const int32_t* widths;
  const int32_t* axes;     // for each frequency, which of the three it takes; or null
  const float* frequencies;
  int64_t count;
  double scale;
  float* output;  // a row is `count` cosines, then `count` sines
)

// See RecurrentState in kernels/interface.py.
STRUCT(RecurrentState,
  float* memory;
  int64_t block_stride, heads_a_block, head_size, first_head;
  const int32_t* read_offsets;
  const int32_t* write_offsets;
  const int32_t* page_table;
)

// Depthwise. A state is the last kernel_size - 1 inputs, oldest first.
KERNEL(CausalConv,
  const float* input;
  int64_t width, kernel_size;
  const float* weight;  // [kernel_size][width], the oldest input's first
  const float* bias;    // or null
  RecurrentState state;
  float* output;
)

// See Kernels.gated_delta_net in kernels/interface.py.
KERNEL(GatedDeltaNet,
  const float* input;
  const float* gates;
  int64_t num_key_heads, num_value_heads, key_dim, value_dim, conv_size;
  const float* conv_weight;
  const float* decay_rates;
  const float* dt_bias;
  const float* norm;
  double epsilon;
  RecurrentState state;
  float* output;
)

// What writing to the KV cache and attending over it have in common.
STRUCT(AttentionInputs,
  const float* qkv;  // a row is the query heads, then the key heads, then the value heads
  int64_t row_width;  // Attend reads only the queries, so there a row may end with them
  const float* angles;
  int64_t rotary_dim;
  const float* norms;  // weights for the RMS norms of query heads, then of key heads; or null
  int64_t norms_values;  // they get an RMS norm too, with no weights
  double epsilon;
  int64_t num_heads, num_kv_heads, head_dim;
  void* cache;  // see kv_cache.h
  Dtype dtype;
  int64_t page_stride;
  const int32_t* cache_positions;  // each row's index in its sequence
  const int32_t* page_offsets;     // where each row's sequence starts in `page_table`
  const int32_t* page_table;
)

KERNEL(WriteKv,
  AttentionInputs inputs;
)

KERNEL(Attend,
  AttentionInputs inputs;
  const int32_t* context_lens;  // how many of its sequence's positions each row attends to
  double scale;
  int64_t window;               // or 0
  int64_t lookahead;            // the most later positions that a row attends to
  double softcap;               // or 0
  const float* sinks;           // a score for each head, which joins the softmax and has no value; or null
  const float* position_bias;   // [heads][2 * max_distance + 1], by key position less query position; or null
  int64_t max_distance;
  int64_t allow_low_precision;  // queries and weights may be rounded to bfloat16
  float* partials;              // room for results by segment, when threads share a context
  int64_t partial_floats;
  float* output;
)

// The weights that Attend gives to values. The fields that it shares with Attend mean the same.
KERNEL(AttentionMap,
  AttentionInputs inputs;
  const int32_t* context_lens;
  double scale;
  int64_t window, lookahead;
  double softcap;
  const float* sinks;
  const float* position_bias;
  int64_t max_distance;
  int64_t length;
  float* output;  // [rows][heads][length]
)

// See Kernels.guide_logits in kernels/interface.py.
KERNEL(GuideLogits,
  float* logits;
  const float* negative;
  int64_t vocab_size;
  const float* scales;
)

// Masks, biases and penalties, in that order: see LogitEdits in kernels/logit_edits.py. Each task is an edited row.
KERNEL(AdjustLogits,
  float* logits;
  int64_t vocab_size;
  const int64_t* index;  // [rows][4]: the row of logits, its mask or -1, and the ends of its biases and of its seen ids
  const uint8_t* masks;
  int64_t mask_bytes;
  const int32_t* bias_ids;
  const float* biases;
  const int32_t* seen_ids;
  const float* seen_counts;
  const float* penalties;  // [rows][3]: repetition, frequency and presence
)

KERNEL(Sample,
  float* logits;  // left divided by the temperature, and -inf where filtered out
  int64_t vocab_size;
  const double* draws;  // [rows][5]: temperature, top_k, top_p, min_p and a uniform number
  int64_t* tokens;      // -1 where a row has NaN or nothing above -inf
)

KERNEL(Score,
  const float* logits;
  int64_t vocab_size;
  int64_t given, top;
  int64_t normalise;
  int64_t* ids;  // [rows][given + top]: the first are passed in, the likeliest are filled in
  float* values;
  int64_t* ranks;
)

// Hardware ceilings, for benchmarks. `rows` tasks each leave one float in `output`.
KERNEL(ReadMemory,
  const float* input;
  int64_t width;
  float* output;
)

KERNEL(MultiplyAdds,
  int64_t count;  // of scalar multiply-adds in each task
  Dtype dtype;    // by the instructions that meet such weights, when they may round
  float* output;
)

#undef ENUM
#undef STRUCT
#undef KERNEL
