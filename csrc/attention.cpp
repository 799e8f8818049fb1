// Attention over a paged cache, for prefill, decode and encoders alike.
//
// WriteKv stores a step's keys and values, and Attend reads them back after rounding. The softmax is taken over fixed
// segments of a sequence, merged in order, so a query's result does not depend on how the sequence was chunked or on
// the queries beside it.
#include <vector>

#include "attention_tile.h"
#include "kv_cache.h"
#include "softmax.h"
#ifdef SPANWISE_AMX
#include "amx/attention.h"
#endif

namespace {

constexpr int MIN_BLOCK = 32, MAX_BLOCK = 128;  // positions to a task; they divide SEGMENT, so all end in the same segment
constexpr int MAX_QUERIES = 192;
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

  // Some rows of one sequence, for one KV head, against the slots from `start` to `end`.
  struct Task {
    int64_t first_row, end_row, kv_head, part, start, end;
  };

 public:
  PagedAttention(const Attend& call, const Team& team)
      : Base(call.inputs), call_(call), group_(in_.num_heads / in_.num_kv_heads), team_(team.sized_for(cut_rows(team.threads))) {
    // A few long contexts would leave threads idle, so each segment is then a task of its own.
    const int64_t parts = ceil_div(*std::max_element(call.context_lens, call.context_lens + call.rows), SEGMENT);
    const bool fits = call.rows * in_.num_heads * parts * (padded_ + PAGE) <= call.partial_floats;
    if (team_.threads > 1 && count_tasks() < 8 * team_.threads && call.rows < MIN_BLOCK * team_.threads && fits) parts_ = parts;
  }

  void run() {
    team_.for_each(count_tasks(), [](int64_t) { return Fetch(); }, [&](Fetch& fetcher, int64_t index) {
      const Task task = task_at(index);
      for (int64_t query = task.first_row * group_, end = task.end_row * group_; query < end; query += MAX_QUERIES)
        attend(task, query, std::min<int64_t>(MAX_QUERIES, end - query), fetcher, query + MAX_QUERIES < end ? index : index + 1);
    });
    if (parts_ == 1) return;
    const int64_t outputs = call_.rows * in_.num_heads;
    team_.sized_for(outputs * parts_ * padded_ * sizeof(float)).for_each(outputs, [&](int64_t output) { join(output); });
  }

 private:
  // Cuts the rows into blocks: large enough to repay reading the keys, and enough for every thread.
  // Gives about the bytes that attention will touch.
  int64_t cut_rows(int threads) {
    int64_t block = MAX_BLOCK, slots = 0;
    while (block > MIN_BLOCK && (block * group_ > MAX_QUERIES || call_.rows * in_.num_kv_heads < 4 * threads * block)) block /= 2;
    for (int64_t row = 0; row < call_.rows; row++) {
      if (row == 0 || in_.page_offsets[row] != in_.page_offsets[row - 1] || (in_.cache_positions[row] & (block - 1)) == 0)
        first_rows_.push_back(row);
      slots += call_.context_lens[row] - first_slot(row) + PAGE;
    }
    first_rows_.push_back(call_.rows);
    return slots * in_.num_kv_heads * 2 * padded_ * sizeof(Stored);
  }

  int64_t first_slot(int64_t row) const { return call_.window ? std::max<int64_t>(0, call_.context_lens[row] - call_.window) : 0; }
  int64_t count_tasks() const { return in_.num_kv_heads * (first_rows_.size() - 1) * parts_; }

  Task task_at(int64_t index) const {
    const int64_t blocks = first_rows_.size() - 1, block = index / parts_ % blocks, part = index % parts_;
    const int64_t first = first_rows_[block], end = first_rows_[block + 1], context_len = call_.context_lens[end - 1];
    const int64_t start = std::max(part, first_slot(first) / SEGMENT) * SEGMENT;
    return {first, end, index / parts_ / blocks, part, start, parts_ > 1 ? std::min((part + 1) * SEGMENT, context_len) : context_len};
  }

  void start_fetching(Fetch& fetcher, const Task& task, int64_t start) const {
    const int64_t pages = ceil_div(std::clamp<int64_t>(task.end - start, 0, SEGMENT), PAGE);
    fetcher.start(pages, 2 * half_ * sizeof(Stored), [&](int64_t page) { return page_of(task.first_row, start + page * PAGE, task.kv_head); });
  }

  // A segment's mixed values, then its peak and total.
  float* partial(int64_t output, int64_t part) const { return call_.partials + (output * parts_ + part) * (padded_ + PAGE); }

  void join(int64_t output) const {
    Query query;
    query.begin(padded_);
    for (int64_t part = 0; part < parts_; part++) {
      const float* from = partial(output, part);
      query.merge<Method>(from[padded_], from[padded_ + 1]);
      for (int64_t d = 0; d < padded_; d += LANES) query.mix(d, load(from + d));
    }
    emit(query, output);
  }

  void emit(const Query& query, int64_t output) const {
    for (int64_t d = 0; d < dim_; d += LANES)
      store_some(call_.output + output * dim_ + d, load(query.mixed + d) / query.total, dim_ - d);
  }

  // Serves `count` of a task's queries, which are numbered row * group + head in the group. While it works on one
  // segment it fetches the next, which after the last is the first of task `following`.
  void attend(const Task& task, int64_t first, int64_t count, Fetch& fetcher, int64_t following) const {
    Query queries[MAX_QUERIES];
    auto for_each_query = [&](auto body) __attribute__((always_inline)) {
      for (int64_t at = 0, row = first / group_, head = first % group_; at < count; at++) {
        body(queries[at], row, task.kv_head * group_ + head);
        if (++head == group_) head = 0, row++;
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
      query.first = first_slot(row), query.context_len = call_.context_lens[row];
    });
    prepare_registers(Method{}, count);
    for (int64_t start = task.start; start < task.end; start += SEGMENT) {
      const int64_t slots = std::min<int64_t>(SEGMENT, queries[count - 1].context_len - start);
      const Stored* pages[SEGMENT_PAGES];
      for (int64_t at = 0; at < slots; at += PAGE) pages[at / PAGE] = page_of(task.first_row, start + at, task.kv_head);
      if (!fetcher.has_started(pages[0])) start_fetching(fetcher, task, start);
      fetcher.finish();
      if (start + SEGMENT < task.end) {
        start_fetching(fetcher, task, start + SEGMENT);
      } else if (following < count_tasks()) {
        const Task next = task_at(following);
        start_fetching(fetcher, next, next.start);
      }
      Softmax<Method> softmax(start, call_.softcap * Method::SCORE_UNIT);
      for (int64_t at = 0; SCALED && at < slots; at += PAGE)
        softmax.set_scales(at, this->scales_of(pages[at / PAGE]), this->scales_of(pages[at / PAGE] + half_), slots - at);
      add_segment(Method{}, queries, count, pages, softmax, fetcher);
    }
    for_each_query([&](Query& query, int64_t row, int64_t head) {
      if (parts_ == 1) return emit(query, row * in_.num_heads + head);
      float* to = std::copy_n(query.mixed, padded_, partial(row * in_.num_heads + head, task.part));
      to[0] = query.peak, to[1] = query.total;
    });
  }

  // Operands take the place of the floats that they are made from.
  static Operand* operands(float* floats) { return reinterpret_cast<Operand*>(floats); }

#ifdef SPANWISE_AMX
  static void prepare_registers(InTiles, int64_t count) {
    const int64_t rows = std::min<int64_t>(count, amx::ROWS);
    amx::configure(rows, rows);
  }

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
    add_tile(queries, fetch);
    for (int64_t first = amx::ROWS; first < count; first += amx::ROWS) add_tile(queries + first, [](int64_t) {});
  }
#endif

  static void prepare_registers(InRegisters, int64_t) {}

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
  const int64_t group_;
  std::vector<int32_t> first_rows_;  // of each block, and then the end
  int64_t parts_ = 1;
  Team team_;
};

}  // namespace

void run(const WriteKv& call, Team& team) {
  const int64_t heads = call.inputs.num_kv_heads;
  with_cache_dtype(call.inputs.dtype, [&](auto stored) {
    const PagedHeads<decltype(stored)> paged(call.inputs);
    // A key touches a line for every dimension or two.
    team.sized_for(call.rows * heads * call.inputs.head_dim * LINE).for_each(call.rows * heads, [&](int64_t task) {
      paged.write(task / heads, task % heads);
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
