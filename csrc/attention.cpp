// Attention over a paged cache, for prefill, decode and encoders alike.
//
// WriteKv stores a step's keys and values, and Attend reads them back after rounding. The softmax is taken over fixed
// segments of a sequence, merged in order, so a query's result does not depend on how the sequence was chunked or on
// the queries beside it.
#include "activations.h"
#include "attention_tile.h"
#ifdef SPANWISE_AMX
#include "amx/attention.h"
#endif

namespace {

constexpr int SEGMENT = 256;
constexpr int QUERY_BLOCK = 32;  // positions to a task; divides SEGMENT, so all end in the same segment
constexpr int MAX_QUERIES = 96;
constexpr int TILE_ROWS = 6;
constexpr int PAGE_VECTORS = PAGE / LANES;
constexpr float MAX_BFLOAT = 0x1.FEp127f;
constexpr int SEGMENT_PAGES = SEGMENT / PAGE;

struct alignas(LINE) Query {
  float rotated[MAX_HEAD_DIM];
  float mixed[MAX_HEAD_DIM];  // values weighted by exp(score - peak)
  float peak, total;
  int64_t first, context_len;  // it attends to the slots between these
};

// Takes in the peak and total of a further segment, and gives the factors for the values so far and for its own.
INLINE void merge(Query& query, float peak, float total, float& kept, float& added) {
  const float lesser = peak == -INFINITY ? 0 : exp(broadcast(-std::abs(peak - query.peak)))[0];
  kept = peak > query.peak ? lesser : 1;
  added = peak > query.peak ? 1 : lesser;
  query.peak = std::max(query.peak, peak);
  query.total = query.total * kept + total * added;
}

// Fewer rows leave registers for more columns.
constexpr int columns_for(int rows) { return std::min(4, ACCUMULATORS / rows / 2 * 2); }

// A step's heads, and where they lie in the cache.
template <class Stored>
class PagedHeads {
 public:
  explicit PagedHeads(const AttentionInputs& inputs) : in_(inputs), dim_(in_.head_dim), padded_(ceil_div(dim_, PAGE) * PAGE) {}

  const float* head_of(int64_t row, int64_t head) const {
    return in_.qkv + (row * (in_.num_heads + 2 * in_.num_kv_heads) + head) * dim_;
  }

  Stored* page_of(int64_t row, int64_t index, int64_t kv_head) const {
    const int64_t page = in_.page_table[in_.page_offsets[row] + index / PAGE];
    return static_cast<Stored*>(in_.cache) + page * in_.page_stride + kv_head * 2 * PAGE * padded_;
  }

  // Normalises a query or key head, and turns dimension d against d + rotary_dim / 2.
  void rotate(int64_t row, int64_t head, float scale, float* to) const {
    const float* from = head_of(row, head);
    if (in_.norms) {
      const float* weights = in_.norms + (head >= in_.num_heads) * dim_;
      Vec squares{};
      for (int64_t d = 0; d < dim_; d += LANES) squares += load_some(from + d, dim_ - d) * load_some(from + d, dim_ - d);
      const float shrink = 1 / std::sqrt(sum_of(squares) / dim_ + float(in_.epsilon));
      for (int64_t d = 0; d < dim_; d += LANES)
        store_some(to + d, load_some(from + d, dim_ - d) * shrink * load_some(weights + d, dim_ - d), dim_ - d);
      from = to;
    }
    for (int64_t d = in_.rotary_dim; d < dim_; d += LANES) store_some(to + d, load_some(from + d, dim_ - d) * scale, dim_ - d);
    const int64_t half = in_.rotary_dim / 2;
    const float* angles = in_.angles + row * in_.rotary_dim;
    for (int64_t d = 0; d < half; d += LANES) {
      const Vec low = load_some(from + d, half - d), high = load_some(from + half + d, half - d);
      const Vec cosine = load_some(angles + d, half - d), sine = load_some(angles + half + d, half - d);
      store_some(to + d, (low * cosine - high * sine) * scale, half - d);
      store_some(to + half + d, (high * cosine + low * sine) * scale, half - d);
    }
  }

  void write(int64_t row, int64_t kv_head) const {
    const int64_t slot = in_.cache_positions[row] % PAGE;
    Stored* page = page_of(row, in_.cache_positions[row], kv_head);
    float key[MAX_HEAD_DIM];
    Stored rounded[MAX_HEAD_DIM];
    rotate(row, in_.num_heads + kv_head, 1, key);
    const float* value = head_of(row, in_.num_heads + in_.num_kv_heads + kv_head);
    // Earlier queries give this value a weight of zero, which hides no NaN. So the key, whose score they
    // drop, carries the fault instead.
    Ints faults{};
    for (int64_t d = 0; d < padded_; d += LANES) {
      const Vec values = load_some(value + d, dim_ - d);
      const Ints is_finite = max(values, -values) <= MAX_BFLOAT;
      store(page + (PAGE + slot) * padded_ + d, is_finite ? values : Vec{});
      faults |= ~is_finite;
    }
    if (sum_of(faults)) key[0] = NAN;
    for (int64_t d = 0; d < padded_; d += LANES) store(rounded + d, load_some(key + d, dim_ - d));
    for (int64_t d = 0; d < dim_; d++) page[d * PAGE + slot] = rounded[d];
  }

 protected:
  const AttentionInputs in_;
  const int64_t dim_, padded_;
};

template <class Method>
class PagedAttention : PagedHeads<typename Method::Stored> {
  using Stored = typename Method::Stored;
  using Operand = typename Method::Operand;
  using Base = PagedHeads<Stored>;
  using Base::in_, Base::dim_, Base::padded_, Base::head_of, Base::page_of, Base::rotate;
  static constexpr int STEP = Method::STEP;

 public:
  explicit PagedAttention(const Attend& call) : Base(call.inputs), call_(call), group_(in_.num_heads / in_.num_kv_heads) {}

  void run(Team& team) const {
    const int64_t rows = call_.rows;
    const int64_t parts = parts_for(team.threads);
    auto setup = [](int64_t) { return Method::prepare_thread(), 0; };
    team.for_each(in_.num_kv_heads * rows * parts, setup, [&](int, int64_t task) {
      const int64_t first = task / parts % rows;
      if (!starts_block(first)) return;
      int64_t end = first + 1;
      while (end < rows && !starts_block(end)) end++;
      for (int64_t query = first * group_; query < end * group_; query += MAX_QUERIES)
        attend(query, std::min<int64_t>(MAX_QUERIES, end * group_ - query), task / parts / rows, task % parts, parts);
    });
    if (parts > 1) team.for_each(rows * in_.num_heads, [&](int64_t output) { join(output, parts); });
  }

 private:
  // A few long contexts would leave threads idle, so each segment is then a task of its own.
  int64_t parts_for(int threads) const {
    int64_t tasks = 0, longest = 0;
    for (int64_t row = 0; row < call_.rows; row++)
      tasks += starts_block(row) * in_.num_kv_heads, longest = std::max<int64_t>(longest, call_.context_lens[row]);
    const int64_t parts = ceil_div(longest, SEGMENT);
    const bool fits = call_.rows * in_.num_heads * parts * (padded_ + PAGE) <= call_.partial_floats;
    return threads > 1 && tasks < 8 * threads && fits ? parts : 1;
  }

  // A segment's mixed values, then its peak and total.
  float* partial(int64_t output, int64_t part, int64_t parts) const {
    return call_.partials + (output * parts + part) * (padded_ + PAGE);
  }

  void join(int64_t output, int64_t parts) const {
    Query query;
    begin(query);
    for (int64_t part = 0; part < parts; part++) {
      const float* from = partial(output, part, parts);
      float kept, added;
      merge(query, from[padded_], from[padded_ + 1], kept, added);
      for (int64_t d = 0; d < padded_; d += LANES) store(query.mixed + d, load(query.mixed + d) * kept + load(from + d) * added);
    }
    emit(query, output);
  }

  void begin(Query& query) const {
    std::fill_n(query.mixed, padded_, 0.0f);
    query.peak = -INFINITY, query.total = 0;
  }

  void emit(const Query& query, int64_t output) const {
    for (int64_t d = 0; d < dim_; d += LANES)
      store_some(call_.output + output * dim_ + d, load(query.mixed + d) / query.total, dim_ - d);
  }

  bool starts_block(int64_t row) const {
    const int block = group_ == 1 ? 2 * QUERY_BLOCK : QUERY_BLOCK;  // enough queries to repay reading the keys
    return row == 0 || in_.page_offsets[row] != in_.page_offsets[row - 1] || in_.cache_positions[row] % block == 0;
  }

  // Serves `count` queries of one sequence and KV head, numbered row * group + head in the group.
  void attend(int64_t first, int64_t count, int64_t kv_head, int64_t part, int64_t parts) const {
    Query queries[MAX_QUERIES];
    auto row_of = [&](int64_t at) { return (first + at) / group_; };
    auto head_at = [&](int64_t at) { return kv_head * group_ + (first + at) % group_; };
    for (int64_t at = 0; at < count; at++)
      for (int64_t d = 0; d < dim_; d += PAGE) {  // the rows lie apart, and likely in another core's cache
        __builtin_prefetch(head_of(row_of(at), head_at(at)) + d, 0, INTO_L2);
        __builtin_prefetch(call_.output + (row_of(at) * in_.num_heads + head_at(at)) * dim_ + d, 1);
      }
    for (int64_t at = 0; at < count; at++) {
      Query& query = queries[at];
      rotate(row_of(at), head_at(at), call_.scale, query.rotated);
      for (int64_t d = 0; STEP > 1 && d < ceil_div(dim_, STEP) * STEP; d += LANES)
        store(operands(query.rotated) + d, load_some(query.rotated + d, dim_ - d));
      begin(query);
      query.context_len = call_.context_lens[row_of(at)];
      query.first = call_.window ? std::max<int64_t>(0, query.context_len - call_.window) : 0;
    }
    const int64_t context_len = queries[count - 1].context_len, end = parts > 1 ? (part + 1) * SEGMENT : context_len;
    for (int64_t start = std::max(part, queries[0].first / SEGMENT) * SEGMENT; start < std::min(end, context_len); start += SEGMENT) {
      const Stored* pages[2 * SEGMENT_PAGES];
      const int64_t known = std::min<int64_t>(2 * SEGMENT_PAGES, ceil_div(context_len - start, PAGE));
      for (int64_t page = 0; page < known; page++) pages[page] = page_of(first / group_, start + page * PAGE, kv_head);
      // The first tile fetches pages as fast as it reads them. In a sequence's first segment it has a lead to gain.
      const int64_t lead = start ? 3 * SEGMENT_PAGES / 4 : SEGMENT_PAGES / 4;
      add_segment(Method{}, queries, count, pages, start, {pages + lead, known - lead, 2 * PAGE * padded_});
    }
    for (int64_t at = 0; at < count; at++) {
      const int64_t output = row_of(at) * in_.num_heads + head_at(at);
      if (parts == 1) {
        emit(queries[at], output);
      } else {
        float* to = std::copy_n(queries[at].mixed, padded_, partial(output, part, parts));
        to[0] = queries[at].peak, to[1] = queries[at].total;
      }
    }
  }

  // Operands take the place of the floats that they are made from.
  static Operand* operands(float* floats) { return reinterpret_cast<Operand*>(floats); }

#ifdef SPANWISE_AMX
  void add_segment(OnAmx, Query* queries, int64_t count, const Stored* const* pages, int64_t start, Fetcher<Stored> next) const {
    auto slots_of = [&](const Query& query) { return std::min<int64_t>(SEGMENT, query.context_len - start); };
    const amx::Segment<SEGMENT> segment(dim_);
    segment.load(pages, slots_of(queries[count - 1]), next, !start);
    for (; count > 0; queries += amx::ROWS, count -= amx::ROWS) {
      const int64_t rows = std::min<int64_t>(amx::ROWS, count), slots = ceil_div(slots_of(queries[rows - 1]), STEP) * STEP;
      // The padding keeps the rows out of each other's sets in the cache.
      alignas(LINE) float scores[amx::ROWS][SEGMENT + LANES], sums[amx::ROWS][MAX_HEAD_DIM + LANES], kept[amx::ROWS], added[amx::ROWS];
      segment.match_keys(operands(queries->rotated), sizeof(Query), slots, scores);
      for (int r = 0; r < rows; r++) softmax(queries[r], scores[r], start, slots, kept[r], added[r]);
      segment.mix_values(scores, slots, sums);
      for (int r = 0; r < rows; r++)
        for (int64_t d = 0; d < padded_; d += LANES)
          store(queries[r].mixed + d, load(queries[r].mixed + d) * kept[r] + load(sums[r] + d) * added[r]);
    }
  }
#endif

  void add_segment(InRegisters, Query* queries, int64_t count, const Stored* const* pages, int64_t start, Fetcher<Stored> next) const {
    for (int64_t tile = 0, tiles = ceil_div(count, TILE_ROWS); tile < tiles; tile++, next = {pages, 0, 0}) {
      const int64_t at = count * tile / tiles;
      with_constant<TILE_ROWS>(count * (tile + 1) / tiles - at, [&](auto rows) { add_segment<rows>(queries + at, pages, start, next); });
    }
  }

  template <int ROWS>
  void add_segment(Query* queries, const Stored* const* pages, int64_t start, Fetcher<Stored> next) const {
    constexpr int COLUMNS = columns_for(ROWS);
    const int64_t slots = std::min<int64_t>(SEGMENT, queries[ROWS - 1].context_len - start);
    alignas(64) float scores[ROWS][SEGMENT];
    for (int64_t vector = 0, vectors = ceil_div(slots, LANES); vector < vectors; vector += COLUMNS)
      with_constant<COLUMNS>(vectors - vector, [&](auto n) {
        match_keys<ROWS, n>(queries, pages, vector, scores, next, !start);
      });

    float kept[ROWS], added[ROWS];
    for (int r = 0; r < ROWS; r++) softmax(queries[r], scores[r], start, slots, kept[r], added[r]);

    for (int64_t vector = 0, vectors = padded_ / LANES; vector < vectors; vector += COLUMNS)
      with_constant<COLUMNS>(vectors - vector, [&](auto n) {
        mix_values<ROWS, n>(queries, pages, slots, vector * LANES, scores, kept, added, next);
      });
  }

  template <int ROWS, int COLUMNS>
  void match_keys(Query* queries, const Stored* const* pages, int64_t first, float (*scores)[SEGMENT],
                  Fetcher<Stored>& next, bool hurry) const {
    const Stored* keys[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++)
      keys[c] = pages[(first + c) / PAGE_VECTORS] + (first + c) % PAGE_VECTORS * LANES;
    Vec sums[ROWS][COLUMNS] = {};
    multiply<Method>(sums, [&](int r) { return operands(queries[r].rotated); }, [&](int c) { return keys[c]; }, dim_, PAGE, next, hurry);
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) store(scores[r] + (first + c) * LANES, sums[r][c]);
  }

  // Turns scores into weights, and gives the factors that merge this segment with those before it.
  INLINE void softmax(Query& query, float* scores, int64_t start, int64_t slots, float& kept, float& added) const {
    const float cap = call_.softcap;
    for (int64_t at = 0; cap && at < slots; at += LANES) store(scores + at, tanh(load(scores + at) / cap) * cap);
    std::fill_n(scores, std::clamp<int64_t>(query.first - start, 0, slots), -INFINITY);
    // Slots past the query may hold stale data, even NaN, so their scores are replaced.
    const int64_t context_len = std::min<int64_t>(slots, query.context_len - start);
    for (int64_t at = context_len / LANES * LANES; at < slots; at += LANES)
      store(scores + at, (Ints)lane_numbers() < int32_t(context_len - at) ? load(scores + at) : broadcast(-INFINITY));
    Vec peaks = broadcast(-INFINITY), totals{};
    for (int64_t at = 0; at < slots; at += LANES) peaks = max(peaks, load(scores + at));
    const float peak = max_of(peaks);
    for (int64_t at = 0; at < slots; at += LANES) {
      const Vec weights = exp(load(scores + at) - (peak == -INFINITY ? 0 : peak));
      store(operands(scores) + at, weights);
      totals += weights;
    }
    merge(query, peak, sum_of(totals), kept, added);
  }

  template <int ROWS, int COLUMNS>
  void mix_values(Query* queries, const Stored* const* pages, int64_t slots, int64_t d,
                  float (*weights)[SEGMENT], const float* kept, const float* added, Fetcher<Stored>& next) const {
    const int64_t padded = padded_;
    Vec sums[ROWS][COLUMNS] = {};
    for (int64_t first = 0; first < slots; first += PAGE) {
      const Stored* values = pages[first / PAGE] + PAGE * padded + d;
      multiply<Method>(sums, [&](int r) { return operands(weights[r]) + first; }, [&](int c) { return values + c * LANES; },
                       std::min<int64_t>(PAGE, slots - first), padded, next, false);
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        float* mixed = queries[r].mixed + d + c * LANES;
        store(mixed, load(mixed) * kept[r] + sums[r][c] * added[r]);
      }
  }

  const Attend call_;
  const int64_t group_;
};

}  // namespace

void run(const WriteKv& call, Team& team) {
  const int64_t heads = call.inputs.num_kv_heads;
  with_dtype(call.inputs.dtype, [&](auto stored) {
    const PagedHeads<decltype(stored)> paged(call.inputs);
    team.for_each(call.rows * heads, [&](int64_t task) { paged.write(task / heads, task % heads); });
  });
}

void run(const Attend& call, Team& team) {
#if defined(SPANWISE_AMX)
  if (call.allow_low_precision && call.inputs.dtype == BFLOAT16) return PagedAttention<OnAmx>(call).run(team);
#elif defined(SPANWISE_BF16_DOT)
  if (call.allow_low_precision && call.inputs.dtype == BFLOAT16) return PagedAttention<Paired>(call).run(team);
#endif
  with_dtype(call.inputs.dtype, [&](auto stored) { PagedAttention<Widened<decltype(stored)>>(call).run(team); });
}
