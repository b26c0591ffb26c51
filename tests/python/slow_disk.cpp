// Preloaded into a rank, it makes the writing of safetensors files take a second for each 8 MB.
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <string>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc uses reserved names.
extern "C" ssize_t write(int descriptor, const void* bytes, size_t count) {
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  if (readlink(link.c_str(), path.data(), path.size() - 1) > 0 &&
      std::string(path.data()).find(".safetensors") != std::string::npos) {
    usleep(count / 8);
  }
  return syscall(SYS_write, descriptor, bytes, count);
}
