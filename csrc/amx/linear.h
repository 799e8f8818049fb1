// Matmuls with bfloat16 weights, in 16 bits or 12, or widened from FP8, on AMX. A panel's layout is already that of two tiles.
//
// The tile unit is so fast that everything else must run beside it. So each step of a pass also fetches some weights,
// expands some, and finishes some rows of the pass before.
#pragma once

#include "../bfloat12.h"
#include "../fp8.h"
#include "../matmul.h"
#include "tiles.h"

namespace amx {

// Prefetches a run of weights. A Xeon reads fastest from four pages at once, so it takes a line of each in turn.
class WeightStream {
 public:
  static constexpr int64_t WAYS = 4, PAGE_BYTES = 4096, BLOCK = WAYS * PAGE_BYTES;

  explicit WeightStream(const char* start = nullptr) : start_(start) {}

  // Only whole blocks of the first `bytes` are then fetched in full.
  INLINE void fetch_until(int64_t bytes) {
    for (; fetched_ < bytes; fetched_ += WAYS * LINE) {
      const char* line = start_ + (fetched_ & -BLOCK) + (fetched_ & (BLOCK - 1)) / WAYS;
      UNROLLED for (int way = 0; way < WAYS; way++) __builtin_prefetch(line + way * PAGE_BYTES, 0, INTO_L2);
    }
  }

  int64_t offset_of(const char* weights) const { return weights - start_; }

 private:
  const char* start_;
  int64_t fetched_ = 0;
};

template <bool COMPRESSED>
struct BfloatTile : TileOnAmx {
  const int64_t in_features, steps, row_bytes, panel_bytes;

  explicit BfloatTile(const Matrix& matrix)
      : in_features(matrix.in_features), steps(ceil_div(in_features, DEPTH)), row_bytes(steps * LINE),
        panel_bytes(COMPRESSED ? bfloat12::panel_bytes(matrix) : PANEL * row_bytes) {}

  // As [step][row][DEPTH].
  void stage(const float* const* inputs, int rows, char* staged, int64_t part, int64_t parts) const {
    const int64_t first = steps * part / parts, end = steps * (part + 1) / parts, width = in_features;
    for (int r = 0; r < rows; r++) {
      const float *input = inputs[r], *ahead = inputs[std::min(r + 2, rows - 1)];
      for (int64_t step = first, at = first * DEPTH; step < end; step++, at += DEPTH) {
        __builtin_prefetch(ahead + at, 0, INTO_L2), __builtin_prefetch(ahead + at + LANES, 0, INTO_L2);
        store_bfloats(staged + (step * rows + r) * LINE, load_some(input + at, width - at), load_some(input + at + LANES, width - at - LANES));
      }
    }
  }
};

template <bool COMPRESSED>
class BfloatMatmul : TiledRows<BfloatTile<COMPRESSED>> {
  using Base = TiledRows<BfloatTile<COMPRESSED>>;
  using Base::matrix_, Base::tile_, Base::rows_, Base::tiles_, Base::first_row, Base::weights, Base::staged;
  static constexpr int STEP_WEIGHTS = DEPTH * PANEL, STEP_BYTES = STEP_WEIGHTS * (COMPRESSED ? 12 : 16) / 8;
  static constexpr int FINISHED_A_STEP = 4;  // rows

  // The sums of a pass, of which the first `done` rows are written.
  struct Sums {
    Vec values[2 * ROWS][2];
    int64_t row, panel;
    int rows = 0, done = 0;

    INLINE void finish(const Rows& whole, int most) {
      if (const int count = std::min(most, rows - done)) whole.finish(values + done, row + done, count, panel), done += count;
    }
  };

  // What a thread carries from one task to the next.
  struct Worker {
    const Rows& rows;
    WeightStream stream;
    int64_t next_panel;
    const char* own = nullptr;   // a single tile's staged rows
    BFloat* expanded = nullptr;  // with several tiles, the panel as the first left it
    Sums last;

    Worker(const BfloatMatmul& matmul, int64_t panel) : rows(matmul.rows_), stream(matmul.weights(panel)), next_panel(panel) {
      stream.fetch_until(WeightStream::BLOCK);
      configure(std::min<int64_t>(rows.count, ROWS), std::clamp<int64_t>(rows.count - ROWS, 1, ROWS));
      if (matmul.tiles_ == 1) own = matmul.stage_own();
      else if (COMPRESSED) expanded = reinterpret_cast<BFloat*>(scratch(PANEL * matmul.tile_.row_bytes));
    }

    ~Worker() { last.finish(rows, 2 * ROWS); }
  };

 public:
  explicit BfloatMatmul(const Rows& rows) : Base(rows) {}

  void run(Team& whole) const {
    Team team = this->sized(whole);
    if (tiles_ > 1) this->stage_all(team);
    const int64_t blocks = this->count_blocks(team.threads), panels = rows_.panels;
    auto setup = [&](int64_t task) { return Worker(*this, rows_.first_panel + task % panels); };
    team.for_each(blocks * panels, setup, [&](Worker& worker, int64_t task) {
      const int64_t block = task / panels, panel = rows_.first_panel + task % panels;
      const int64_t first = tiles_ * block / blocks, count = tiles_ * (block + 1) / blocks - first;
      if (std::exchange(worker.next_panel, panel + 1) != panel) worker.stream = WeightStream(weights(panel));
      // The first tile reads the whole panel, so the stream leads by what the others fetch.
      const int64_t each = tile_.panel_bytes / count, lead = WeightStream::BLOCK + (count - 1) * each;
      for (int64_t index = 0, fetched = worker.stream.offset_of(weights(panel)) + lead; index < count; index++, fetched += each) {
        const int64_t row = first_row(first + index), rows = first_row(first + index + 1) - row;
        const TilePass pass{panel, row, int(rows), fetched, STEP_BYTES / count};
        if (COMPRESSED && index == 0) rows > ROWS ? multiply<2, COMPRESSED>(worker, pass) : multiply<1, COMPRESSED>(worker, pass);
        else rows > ROWS ? multiply<2, false>(worker, pass) : multiply<1, false>(worker, pass);
      }
    });
  }

 private:
  // One tile's pass over a panel. It takes the stream on from `fetched`, by `pace` bytes a step.
  struct TilePass {
    int64_t panel, row;
    int rows;
    int64_t fetched, pace;
  };

  // The sums are HEIGHT tiles of rows by two.
  template <int HEIGHT, bool EXPANDS>
  __attribute__((noinline)) void multiply(Worker& worker, TilePass pass) const {
    for_each<2 * HEIGHT>([&](auto tile) {
      matrix_.bias ? load_tile<tile>(matrix_.bias + pass.panel * PANEL + tile % 2 * LANES, 0) : zero_tile<tile>();
    });
    // A tile cannot be loaded from stores that are still in flight, so weights are expanded some steps before their use.
    constexpr int LEAD = EXPANDS ? 2 : 0, RING = 4, CHUNKS = STEP_WEIGHTS / bfloat12::CHUNK_WEIGHTS;
    alignas(LINE) BFloat ring[EXPANDS ? RING * STEP_WEIGHTS : 1];
    BFloat* const panel = !COMPRESSED ? (BFloat*)weights(pass.panel) : worker.expanded ? worker.expanded : ring;
    const int64_t wrap = panel == ring ? RING - 1 : -1, steps = tile_.steps;
    bfloat12::Reader reader = EXPANDS ? bfloat12::Reader(matrix_, pass.panel) : bfloat12::Reader();
    WeightStream stream = worker.stream;
    const char* inputs = worker.own ? worker.own : staged(pass.row);

    for (int64_t next = 0, step = -LEAD; step < steps; next++, step++) {
      UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (next >= steps) break;
        stream.fetch_until(pass.fetched += pass.pace / CHUNKS);
        if (EXPANDS) reader.expand(panel + (next & wrap) * STEP_WEIGHTS + chunk * bfloat12::CHUNK_WEIGHTS);
      }
      if (step < 0) continue;
      const BFloat* own = panel + (step & wrap) * STEP_WEIGHTS;
      stream_tile<4>(inputs, LINE), stream_tile<6>(own, 2 * LINE), stream_tile<7>(own + PANEL, 2 * LINE);
      if (HEIGHT == 2) stream_tile<5>(inputs + ROWS * LINE, LINE);
      for_each<2 * HEIGHT>([](auto tile) { multiply_bfloat_tiles<tile, 4 + tile / 2, 6 + tile % 2>(); });
      inputs += pass.rows * LINE;
      if (step % 2) worker.last.finish(rows_, FINISHED_A_STEP);
      else if (const int64_t done = step / 2 * FINISHED_A_STEP; done < pass.rows)
        rows_.prefetch(pass.row + done, std::min<int64_t>(FINISHED_A_STEP, pass.rows - done), pass.panel);
    }
    worker.stream = stream;
    Sums& sums = worker.last;
    sums.finish(rows_, 2 * ROWS);
    for_each<2 * HEIGHT>([&](auto tile) { store_tile<tile>(&sums.values[tile / 2 * ROWS][tile % 2], 2 * LINE); });
    sums.row = pass.row, sums.panel = pass.panel, sums.rows = pass.rows, sums.done = 0;
  }
};

// The tile unit sums each group of inputs, and the vector unit scales those sums.
struct Fp8Tile : BfloatTile<false> {
  static constexpr int FEW_ROWS = 0;

  const Matrix matrix;
  const int64_t panel_bytes, expanded_bytes;

  explicit Fp8Tile(const Matrix& matrix)
      : BfloatTile(matrix), matrix(matrix), panel_bytes(steps * DEPTH * PANEL), expanded_bytes(panel_bytes * sizeof(BFloat)) {}

  static void prepare_thread() { configure(); }

  template <int PANELS>
  void multiply(Vec (*sums)[TILE_ROWS][2], int rows, const char* staged, const Pass& pass) const {
    for (int half = 0; half < 2; half++) {
      const Vec bias = matrix.bias ? load(matrix.bias + pass.panel * PANEL + half * LANES) : Vec{};
      for (int r = 0; r < rows; r++) sums[0][r][half] = bias;
    }
    const int64_t padded = steps * DEPTH, each = matrix.group_features;
    BFloat* const weights = reinterpret_cast<BFloat*>(pass.expanded);
    // A tile cannot be loaded from stores that are still in flight, so the widening keeps one group ahead.
    auto widen = [&](int64_t first) {
      if (pass.is_first && first < padded)
        fp8::widen(fp8::weights_of(matrix, pass.panel) + first * PANEL, weights + first * PANEL, std::min(each, padded - first));
    };
    Prefetcher<1> prefetcher(pass, panel_bytes);
    const float* scales = fp8::scales_of(matrix, pass.panel);
    widen(0);
    for (int64_t first = 0; first < padded; first += each, scales += PANEL) {
      widen(first + each);
      fp8::prefetch_scales(scales);
      for_each<4>([](auto tile) { zero_tile<tile>(); });
      for (int64_t at = first; at < std::min(first + each, padded); at += DEPTH, staged += rows * LINE) {
        prefetcher.advance(DEPTH * PANEL / LINE);
        add_step(staged, weights + at * PANEL, rows > ROWS);
      }
      add_scaled(sums[0], rows, scales);
    }
  }

 private:
  static INLINE void add_step(const char* inputs, const BFloat* weights, bool is_tall) {
    stream_tile<4>(inputs, LINE), stream_tile<6>(weights, 2 * LINE), stream_tile<7>(weights + PANEL, 2 * LINE);
    multiply_bfloat_tiles<0, 4, 6>(), multiply_bfloat_tiles<1, 4, 7>();
    if (!is_tall) return;
    stream_tile<5>(inputs + ROWS * LINE, LINE);
    multiply_bfloat_tiles<2, 5, 6>(), multiply_bfloat_tiles<3, 5, 7>();
  }

  static INLINE void add_scaled(Vec (*sums)[2], int rows, const float* scales) {
    Vec partial[TILE_ROWS][2];
    for_each<4>([&](auto tile) {
      if (tile < 2 || rows > ROWS) store_tile<tile>(&partial[tile / 2 * ROWS][tile % 2], 2 * LINE);
    });
    UNROLLED for (int half = 0; half < 2; half++) {
      const Vec scale = load(scales + half * LANES);
      for (int r = 0; r < rows; r++) sums[r][half] = multiply_add(partial[r][half], scale, sums[r][half]);
    }
  }
};

}  // namespace amx
