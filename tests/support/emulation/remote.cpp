// Runs programs sent over a pipe, so that Python can call kernels built for another architecture.
// It first sends its schema. A request is: threads; calls; the buffers, of which the first is the program;
// and (buffer, word, buffer, offset) for each address.
// The reply is the buffers as the program left them.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

extern "C" const char* spanwise_schema();
extern "C" void spanwise_run(const void* calls, int count, int threads, void* borrowed);

struct alignas(64) Line {  // as the cache's memory is aligned
  char bytes[64];
};

struct Buffer {
  int64_t size;
  std::vector<Line> lines;
  char* data() { return reinterpret_cast<char*>(lines.data()); }
};

static int64_t read_word() {
  int64_t word;
  if (std::fread(&word, sizeof word, 1, stdin) != 1) std::exit(0);
  return word;
}

int main() {
  const int64_t length = std::strlen(spanwise_schema());
  std::fwrite(&length, sizeof length, 1, stdout);
  std::fputs(spanwise_schema(), stdout);
  std::fflush(stdout);
  while (true) {
    const int64_t threads = read_word(), calls = read_word();
    std::vector<Buffer> buffers(read_word());
    for (auto& buffer : buffers) {
      buffer.size = read_word(), buffer.lines.resize(buffer.size / sizeof(Line) + 1);
      if (int64_t(std::fread(buffer.data(), 1, buffer.size, stdin)) != buffer.size) return 1;
    }
    for (int64_t addresses = read_word(); addresses; addresses--) {
      const int64_t holder = read_word(), word = read_word(), buffer = read_word();
      reinterpret_cast<char**>(buffers[holder].data())[word] = buffers[buffer].data() + read_word();
    }
    spanwise_run(buffers[0].data(), calls, threads, nullptr);
    for (auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size, stdout);
    std::fflush(stdout);
  }
}
