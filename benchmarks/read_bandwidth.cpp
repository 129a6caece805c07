// Prints how many bytes a second some threads can read from memory: read_bandwidth THREADS BYTES
//
// Processors differ in what keeps most reads in flight, so this is the best of several ways.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

#ifdef __AVX512F__
constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr std::size_t kVectorBytes = 32;
#else
constexpr std::size_t kVectorBytes = 16;
#endif
using Vector = std::uint64_t __attribute__((vector_size(kVectorBytes), may_alias));

constexpr std::size_t kLine = 64, kHugePage = 2 << 20;
// An odd number of lines in each stream, so that the streams do not fight over cache sets.
constexpr std::size_t kPiece = 16 * 1021 * kLine;
constexpr int kRounds = 5;

// Reads `Streams` equal stretches side by side, prefetching `Ahead` bytes ahead unless that is 0.
template <std::size_t Streams, std::size_t Ahead>
std::uint64_t read(const char* memory, std::size_t bytes) {
  const std::size_t stretch = bytes / Streams;
  Vector sum = {};
  for (std::size_t offset = 0; offset < stretch; offset += kLine) {
    for (std::size_t stream = 0; stream < Streams; ++stream) {
      const char* line = memory + stream * stretch + offset;
      if (Ahead) __builtin_prefetch(line + Ahead, 0, 2);
      for (std::size_t part = 0; part < kLine; part += kVectorBytes)
        sum += *reinterpret_cast<const Vector*>(line + part);
    }
  }
  std::uint64_t total = 0;
  for (std::size_t lane = 0; lane < kVectorBytes / sizeof total; ++lane) total += sum[lane];
  return total;
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count == 3 ? std::atoi(arguments[1]) : 0;
  const long long wanted = count == 3 ? std::atoll(arguments[2]) : 0;
  if (threads < 1 || wanted < 1)
    return std::fputs("usage: read_bandwidth THREADS BYTES\n", stderr), 2;
  const std::size_t pieces = wanted / kPiece + 1, bytes = pieces * kPiece;
  char* memory =
      static_cast<char*>(std::aligned_alloc(kHugePage, (bytes / kHugePage + 2) * kHugePage));
  if (!memory) return std::perror("read_bandwidth"), 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
#pragma omp parallel for num_threads(threads) schedule(static)
  for (std::size_t i = 0; i < pieces; ++i) std::memset(memory + i * kPiece, 1, kPiece);

  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    for (const auto reader : {read<1, 4096>, read<4, 0>, read<8, 0>, read<16, 1024>}) {
      std::uint64_t sum = 0;
      const double start = omp_get_wtime();
      // Threads take pieces as they come free, or the slowest would set the pace.
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(+ : sum)
      for (std::size_t i = 0; i < pieces; ++i) sum += reader(memory + i * kPiece, kPiece);
      best = std::max(best, bytes / (omp_get_wtime() - start));
      if (sum != bytes / sizeof sum * 0x0101010101010101)
        return std::fputs("A reader missed some bytes.\n", stderr), 1;
    }
  }
  std::printf("%.0f\n", best);
}
