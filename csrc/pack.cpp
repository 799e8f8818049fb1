// Packs floating-point weights while a model loads.
#include <vector>

#include "bfloat12.h"
#include "source.h"

namespace {

using namespace bfloat12;

// A table holds eight magnitudes, and then the same with the sign set. They are the run of eight that covers most of a
// sample, but the least gives way to zero where that is commoner, as in a pruned matrix. Returns the run's start.
int choose_table(const BFloat* weights, int64_t count, uint8_t* table) {
  constexpr int SAMPLES = 1024;
  int counts[128] = {};
  const int64_t step = count / SAMPLES | 1;  // an odd step visits every column
  for (int64_t at = 0; at < count; at += step) counts[weights[at].bits >> 8 & 0x7F]++;
  int start = 0;
  for (int first = 0, run = 0, most = 0; first <= 120; first++) {
    if (first == 0) for (int at = 1; at < 8; at++) run += counts[at];
    else run += counts[first + 7] - counts[first];
    if (const int covered = run + std::max(counts[first], counts[0]); covered > most) most = covered, start = first;
  }
  for (int at = 0; at < 16; at++) table[at] = (at % 8 == 0 && counts[0] > counts[start] ? 0 : start + at % 8) | at / 8 << 7;
  return start;
}

// Returns whether the chunk has exceptions.
bool compress_chunk(const Bits* from, const uint8_t* table, uint8_t start, char* to) {
  const Bytes lowest = Bytes{} + start, highest = lowest + 7;
  Bits misses{};
  for (char* end = to + CHUNK_BYTES; to < end; to += 3 * VECTOR) {
    Bits both{};
    UNROLLED for (int nibble = 0; nibble < 2; nibble++, from += 2) {
      const Bytes high = permute<split<1>>((Bytes)from[0], (Bytes)from[1]), magnitude = high & 0x7F;
      const Bytes raised = magnitude > lowest ? magnitude : lowest;
      const Bits indices = (Bits)((raised < highest ? raised : highest) - lowest) | ((Bits)high >> 4 & 0x08080808);
      misses |= (Bits)look_up_bytes(table, (Ints)indices) ^ (Bits)high;
      both |= indices << 4 * nibble;
      store_bits(to + nibble * VECTOR, (Bits)permute<split<0>>((Bytes)from[0], (Bytes)from[1]));
    }
    store_bits(to + 2 * VECTOR, both);
  }
  return max_of(misses);
}

void compress_panel(const Compress& call, int64_t panel) {
  const int64_t count = padded_features(call.matrix) * PANEL;
  const BFloat* weights = reinterpret_cast<const BFloat*>(read_panel(call.source, panel, count / PANEL / 2));
  Header header{};
  const int start = choose_table(weights, count, header.table);
  std::vector<uint32_t> exceptions;
  char* to = panel_at(call.matrix, panel) + sizeof header;
  for (int64_t first = 0; first < count; first += CHUNK_WEIGHTS, to += CHUNK_BYTES) {
    if (!compress_chunk(reinterpret_cast<const Bits*>(weights + first), header.table, start, to)) continue;
    BFloat expanded[CHUNK_WEIGHTS];
    expand_chunk(header.table, to, expanded, [](const char*) {});
    for (int run = 0; run < CHUNK_WEIGHTS; run += 16) {
      if (!std::memcmp(expanded + run, weights + first + run, 16 * sizeof(BFloat))) continue;
      for (int at = run; at < run + 16; at++)
        if (const int bits = weights[first + at].bits; bits != expanded[at].bits) exceptions.push_back((first + at) << 8 | bits >> 8);
    }
  }
  exceptions.push_back(END);
  header.first_exception = __atomic_fetch_add(call.exception_count, exceptions.size(), __ATOMIC_RELAXED);
  std::memcpy(panel_at(call.matrix, panel), &header, sizeof header);
  if (header.first_exception + int64_t(exceptions.size()) <= call.max_exceptions)
    std::copy(exceptions.begin(), exceptions.end(), call.matrix.exceptions + header.first_exception);
}

}  // namespace

void run(const Pack& call, Team& team) {
  team.for_each(call.rows, [&](int64_t panel) {
    const int64_t length = call.padded_length;
    if (call.element_bytes == 4) return read_panel(call.source, panel, length, static_cast<Bits*>(call.panels) + panel * length * 2);
    const Bits* pairs = read_panel(call.source, panel, ceil_div(length, 2));
    uint16_t* to = static_cast<uint16_t*>(call.panels) + panel * length * PANEL;
    for (int64_t at = 0; at < length; at++)
      UNROLLED for (int half = 0; half < 2; half++, to += LANES) store_low<uint16_t>(to, pairs[at / 2 * 2 + half] >> at % 2 * 16);
  });
}

void run(const Compress& call, Team& team) {
  team.for_each(call.rows, [&](int64_t panel) { compress_panel(call, panel); });
}

void run(const Convert& call, Team& team) {
  constexpr int64_t RUN = 1 << 15;
  with_dtype(call.input_dtype, [&](auto from_type) {
    with_dtype(call.output_dtype, [&](auto to_type) {
      using From = decltype(from_type);
      using To = decltype(to_type);
      team.sized_for(call.rows * (sizeof(From) + sizeof(To))).for_each(ceil_div(call.rows, RUN), [&](int64_t task) {
        const int64_t count = std::min(RUN, call.rows - task * RUN), whole = count / LANES * LANES;
        const From* from = static_cast<const From*>(call.input) + task * RUN;
        To* to = static_cast<To*>(call.output) + task * RUN;
        if constexpr (std::is_same_v<From, To>) return void(std::memcpy(to, from, count * sizeof(To)));
        for (int64_t at = 0; at < whole; at += LANES) store(to + at, load(from + at));
        From rest[LANES] = {};
        To rounded[LANES];
        std::memcpy(rest, from + whole, (count - whole) * sizeof(From));
        store(rounded, load(rest));
        std::memcpy(to + whole, rounded, (count - whole) * sizeof(To));
      });
    });
  });
}
