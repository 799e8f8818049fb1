// Attention over a paged cache, for prefill, decode and encoders alike.
//
// WriteKv stores a step's keys and values, and Attend reads them back after rounding. The softmax is taken over fixed
// segments of a sequence, merged in order, so a query's result does not depend on how the sequence was chunked or on
// the queries beside it.
#include <numeric>

#include "attention_plan.h"
#include "attention_tile.h"
#include "kv_cache.h"
#ifdef SPANWISE_AMX
#include "amx/attention.h"
#endif

namespace {

constexpr int TILE_ROWS = 6;
constexpr int PAGE_VECTORS = PAGE / LANES;
constexpr int SEGMENT_PAGES = SEGMENT / PAGE;

// Fewer rows leave registers for more columns.
constexpr int columns_for(int rows) { return std::min(4, ACCUMULATORS / rows / 2 * 2); }

template <class Method>
class PagedAttention : PagedHeads<typename Method::Stored> {
  using Stored = typename Method::Stored;
  using Operand = typename Method::Operand;
  using Fetch = Fetcher<Method::FETCH_WAYS, SEGMENT_PAGES>;
  using Base = PagedHeads<Stored>;
  using Base::SCALED, Base::in_, Base::dim_, Base::padded_, Base::half_, Base::head_of, Base::page_of, Base::key_dims;
  static constexpr int STEP = Method::STEP;

 public:
  PagedAttention(const Attend& call, const Team& team)
      : Base(call.inputs), call_(call), team_(team.sized_for(count_bytes())), plan_(call_, team_.threads) {}

  void run() {
    team_.for_each(plan_.count_tasks(), [](int64_t) { return Fetch(); }, [&](Fetch& fetcher, int64_t index) { attend(index, fetcher); });
    if (plan_.parts == 1) return;
    const int64_t outputs = call_.rows * in_.num_heads;
    team_.sized_for(outputs * plan_.parts * padded_ * sizeof(float)).for_each(outputs, [&](int64_t output) { join(output); });
  }

 private:
  // Of the keys and values that the rows meet.
  int64_t count_bytes() const {
    const int64_t slots = std::accumulate(call_.context_lens, call_.context_lens + call_.rows, call_.rows * PAGE);
    return slots * in_.num_kv_heads * 2 * padded_ * sizeof(Stored);
  }

  void find_pages(const Piece& piece, const Stored** pages) const {
    const int64_t row = (piece.first + piece.count - 1) / plan_.group;
    for (int64_t at = 0; at < piece.slots; at += PAGE) pages[at / PAGE] = page_of(row, piece.start + at, piece.kv_head);
  }

  void start_fetching(Fetch& fetcher, const Piece& piece) const {
    const Stored* pages[SEGMENT_PAGES];
    find_pages(piece, pages);
    fetcher.start(pages, ceil_div(piece.slots, PAGE), 2 * half_ * sizeof(Stored));
  }

  float* partial(int64_t output, int64_t part) const { return call_.partials + (output * plan_.parts + part) * plan_.partial_floats(); }

  void join(int64_t output) const {
    Query query;
    query.begin(padded_);
    for (int64_t part = 0; part < plan_.parts; part++) {
      const float* from = partial(output, part);
      query.merge<Method>(from[padded_], from[padded_ + 1]);
      for (int64_t d = 0; d < padded_; d += LANES) query.mix(d, load(from + d));
    }
    emit(query, output);
  }

  void emit(Query& query, int64_t output) const {
    if (call_.sinks) {
      query.merge<Method>(call_.sinks[output % in_.num_heads] * Method::SCORE_UNIT, 1);
      for (int64_t d = 0; d < padded_; d += LANES) query.mix(d, Vec{});
    }
    for (int64_t d = 0; d < dim_; d += LANES)
      store_some(call_.output + output * dim_ + d, load(query.mixed + d) / query.total, dim_ - d);
  }

  // While it works on one piece it fetches the next, which after its last is the first of the next task.
  void attend(int64_t index, Fetch& fetcher) const {
    const AttentionTask task = plan_.task(index);
    Query queries[MAX_QUERIES + Method::SPARE_ROWS];
    auto for_each_query = [&, group = plan_.group](auto body) __attribute__((always_inline)) {
      for (int64_t at = 0, row = task.first / group, head = task.first % group; at < task.count; at++) {
        body(queries[at], row, task.kv_head * group + head);
        if (++head == group) head = 0, row++;
      }
    };
    for_each_query([&](Query&, int64_t row, int64_t head) __attribute__((always_inline)) {
      for (int64_t d = 0; d < dim_; d += PAGE) {  // the rows lie apart, and likely in another core's cache
        __builtin_prefetch(head_of(row, head) + d, 0, INTO_L2);
        __builtin_prefetch(call_.output + (row * in_.num_heads + head) * dim_ + d, 1);
      }
    });
    for_each_query([&](Query& query, int64_t row, int64_t head) {
      this->rotate(row, head, call_.scale * Method::SCORE_UNIT / (SCALED ? this->spread_over() : 1), query.rotated);
      if (SCALED) this->spread_outliers(query.rotated);
      for (int64_t d = 0; STEP > 1 && d < ceil_div(key_dims(), STEP) * STEP; d += LANES)
        store(operands(query.rotated) + d, load_some(query.rotated + d, key_dims() - d));
      query.begin(padded_);
      query.first = plan_.first_slot(row), query.context_len = plan_.end_slot(row);
      const int64_t same_position = head * (2 * call_.max_distance + 1) + call_.max_distance;
      query.bias = call_.position_bias ? call_.position_bias + (same_position - in_.cache_positions[row]) : nullptr;
    });
    for (Piece piece = plan_.first_piece(task), next; piece.count; piece = next) {
      const Stored* pages[SEGMENT_PAGES];
      find_pages(piece, pages);
      if (!fetcher.has_started(pages[0])) start_fetching(fetcher, piece);
      fetcher.finish();
      if ((next = plan_.next_piece(task, piece)).count) start_fetching(fetcher, next);
      else if (index + 1 < plan_.count_tasks()) start_fetching(fetcher, plan_.first_piece(plan_.task(index + 1)));
      Softmax<Method> softmax(piece.start, call_.softcap * Method::SCORE_UNIT);
      for (int64_t at = 0; SCALED && at < piece.slots; at += PAGE)
        softmax.set_scales(at, this->scales_of(pages[at / PAGE]), this->scales_of(pages[at / PAGE] + half_), piece.slots - at);
      add_segment(Method{}, queries + piece.first - task.first, piece.count, pages, softmax, fetcher);
    }
    for_each_query([&](Query& query, int64_t row, int64_t head) {
      if (plan_.parts == 1) return emit(query, row * in_.num_heads + head);
      float* to = std::copy_n(query.mixed, padded_, partial(row * in_.num_heads + head, task.part));
      to[0] = query.peak, to[1] = query.total;
    });
  }

  // Operands take the place of the floats that they are made from.
  static Operand* operands(float* floats) { return reinterpret_cast<Operand*>(floats); }

#ifdef SPANWISE_AMX
  void add_segment(InTiles, Query* queries, int64_t count, const Stored* const* pages, const Softmax<Method>& softmax, Fetch& next) const {
    const amx::Segment<Method, SEGMENT> segment(key_dims());
    const int64_t known = softmax.slots_of(queries[count - 1]);
    auto fetch = [&](int64_t elements) __attribute__((always_inline)) { next.advance(elements * sizeof(Stored)); };
    auto add_tile = [&](Query* own, auto fetch) {
      const int64_t rows = std::min<int64_t>(amx::ROWS, queries + count - own), slots = ceil_div(softmax.slots_of(own[rows - 1]), STEP) * STEP;
      alignas(LINE) Scores scores[amx::ROWS];
      alignas(LINE) float sums[amx::ROWS][MAX_HEAD_DIM + LANES];
      segment.match_keys(operands(own->rotated), sizeof(Query), slots, scores, fetch);
      if (own == queries) segment.load_values(pages, half_, known, fetch);
      softmax.template apply<amx::ROWS>(own, rows, scores, slots);
      segment.mix_values(scores, slots, sums, fetch);
      for (int r = 0; r < rows; r++)
        for (int64_t d = 0, padded = padded_; d < padded; d += LANES) own[r].mix(d, load(sums[r] + d));
    };
    segment.load_keys(pages, known, fetch);
    amx::configure(std::min<int64_t>(count, amx::ROWS), std::min<int64_t>(count, amx::ROWS));
    add_tile(queries, fetch);
    for (int64_t first = amx::ROWS; first < count; first += amx::ROWS) add_tile(queries + first, [](int64_t) {});
  }
#endif

  void add_segment(InRegisters, Query* queries, int64_t count, const Stored* const* pages, const Softmax<Method>& softmax, Fetch& next) const {
    for (int64_t tile = 0, tiles = ceil_div(count, TILE_ROWS); tile < tiles; tile++) {
      const int64_t at = count * tile / tiles;
      with_constant<TILE_ROWS>(count * (tile + 1) / tiles - at, [&](auto rows) { add_tile<rows>(queries + at, pages, softmax, next); });
    }
  }

  template <int ROWS>
  void add_tile(Query* queries, const Stored* const* pages, const Softmax<Method>& softmax, Fetch& next) const {
    constexpr int COLUMNS = columns_for(ROWS);
    const int64_t slots = softmax.slots_of(queries[ROWS - 1]);
    alignas(LINE) Scores scores[ROWS];
    for (int64_t vector = 0, vectors = ceil_div(slots, LANES); vector < vectors; vector += COLUMNS)
      with_constant<COLUMNS>(vectors - vector, [&](auto n) { match_keys<ROWS, n>(queries, pages, vector, scores, next); });
    softmax.template apply<TILE_ROWS>(queries, ROWS, scores, slots);
    for (int64_t vector = 0, vectors = padded_ / LANES; vector < vectors; vector += COLUMNS)
      with_constant<COLUMNS>(vectors - vector, [&](auto n) { mix_values<ROWS, n>(queries, pages, slots, vector * LANES, scores, next); });
  }

  template <int ROWS, int COLUMNS>
  void match_keys(Query* queries, const Stored* const* pages, int64_t first, Scores* scores, Fetch& next) const {
    const Stored* keys[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++)
      keys[c] = pages[(first + c) / PAGE_VECTORS] + (first + c) % PAGE_VECTORS * LANES;
    Vec sums[ROWS][COLUMNS] = {};
    multiply<Method>(sums, [&](int r) { return operands(queries[r].rotated); }, [&](int c) { return keys[c]; }, key_dims(), PAGE, next);
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) store(scores[r] + (first + c) * LANES, sums[r][c]);
  }

  template <int ROWS, int COLUMNS>
  void mix_values(Query* queries, const Stored* const* pages, int64_t slots, int64_t d, Scores* weights, Fetch& next) const {
    const int64_t padded = padded_;
    Vec sums[ROWS][COLUMNS] = {};
    for (int64_t first = 0; first < slots; first += PAGE) {
      const Stored* values = pages[first / PAGE] + half_ + d;
      multiply<Method>(sums, [&](int r) { return operands(weights[r]) + first; }, [&](int c) { return values + c * LANES; },
                       std::min<int64_t>(PAGE, slots - first), padded, next);
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) queries[r].mix(d + c * LANES, sums[r][c]);
  }

  const Attend call_;
  Team team_;
  const AttentionPlan plan_;
};

}  // namespace

void run(const WriteKv& call, Team& team) {
  const int64_t heads = call.inputs.num_kv_heads;
  with_cache_dtype(call.inputs.dtype, [&](auto stored) {
    const PagedHeads<decltype(stored)> paged(call.inputs);
    // A key touches a line for every dimension or two.
    team.sized_for(call.rows * heads * call.inputs.head_dim * LINE).for_each(call.rows * heads, [&](int64_t task) {
      const int64_t row = task / heads, head = task % heads;
      if (row + 1 < call.rows) paged.prefetch(row + 1, head);
      paged.write(row, head);
    });
  });
}

void run(const Attend& call, Team& team) {
  if (!call.rows) return;
#ifdef SPANWISE_BF16_DOT
  if (call.allow_low_precision && call.inputs.dtype == BFLOAT16) return PagedAttention<Paired<BFloat>>(call, team).run();
  if (call.allow_low_precision && call.inputs.dtype == INT8) return PagedAttention<Paired<int8_t>>(call, team).run();
#endif
  with_cache_dtype(call.inputs.dtype, [&](auto stored) { PagedAttention<Widened<decltype(stored)>>(call, team).run(); });
}
