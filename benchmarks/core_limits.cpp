// Writes what one core can do at best into FOLDER/limits.RANK, as JSON: fp32 FLOP/s from registers,
// and bytes/s to and from memory. `python -m benchmarks.breakdown` runs it on every rank at once.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

namespace {

using Vec = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));

constexpr size_t kChains = 12;  // Enough to fill two pipelines, and few enough for the registers.
constexpr int kLinks = 1 << 22;
constexpr size_t kMemoryBytes = size_t{256} << 20;

volatile float opaque = 0.5;  // What the compiler cannot see through, it cannot leave out.

void multiply_and_add() {
  const Vec factor = opaque - Vec{};
  std::array<Vec, kChains> sums;
  for (Vec& sum : sums) sum = opaque - Vec{};
  for (int link = 0; link < kLinks; ++link) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = sum * factor + factor;
  }
#pragma GCC unroll 12
  for (const Vec& sum : sums) opaque = opaque * (sum[0] + sum[1]) / 2;
}

template <class Work>
double best_rate(double amount, Work work) {
  double best = 0;
  for (int run = 0; run < 20; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / took.count());
  }
  return best;
}

}  // namespace

int main(int count, char** words) {
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (count != 2 || rank == nullptr) return 2;
  std::vector<Vec> memory(kMemoryBytes / sizeof(Vec));
  const double flops = best_rate(2.0 * kLinks * kChains * sizeof(Vec) / 4, multiply_and_add);
  const double bytes = best_rate(2.0 * kMemoryBytes, [&] {
    const float step = opaque;
    for (Vec& values : memory) values += step;
    opaque = std::min(step, memory[static_cast<size_t>(step)][0]);
  });
  std::ofstream(std::string(words[1]) + "/limits." + rank) << '[' << flops << ", " << bytes << ']';
}
