#include "support/thread_group.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "flatshard/error.h"

namespace flatshard::test {
namespace {

class PostOffice {
 public:
  using Route = std::tuple<int, int, int>;  // Channel, sender and receiver.

  void send(Route route, std::span<const std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    boxes_[route].emplace_back(bytes.begin(), bytes.end());
    changed_.notify_all();
  }

  void receive(Route route, std::span<std::byte> bytes) {
    std::unique_lock lock(mutex_);
    auto& box = boxes_[route];
    changed_.wait(lock, [&] { return error_ || !box.empty(); });
    if (box.empty()) throw Error("another rank has failed");
    if (box.front().size() != bytes.size()) throw Error("a message has the wrong size");
    std::ranges::copy(box.front(), bytes.begin());
    box.pop_front();
  }

  void fail(const std::exception_ptr& error) {
    const std::scoped_lock lock(mutex_);
    if (!error_) error_ = error;
    changed_.notify_all();
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Route, std::deque<std::vector<std::byte>>> boxes_;
  std::exception_ptr error_;
};

class ThreadGroup final : public ProcessGroup {
 public:
  ThreadGroup(const Cluster& cluster, PostOffice& post, int rank)
      : cluster_(cluster), post_(post), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return cluster_.ranks; }
  bool allows_shared_memory() const override { return cluster_.shared_memory; }
  std::vector<int> node_ranks() const override {
    std::vector<int> ranks;
    for (int other = 0; other < size(); ++other) {
      if (cluster_.hosts.empty() || cluster_.hosts[other] == cluster_.hosts[rank_]) {
        ranks.push_back(other);
      }
    }
    return ranks;
  }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    for (int peer = 0; peer < size(); ++peer) post_.send({0, rank_, peer}, mine);
    for (int peer = 0; peer < size(); ++peer) {
      post_.receive({0, peer, rank_}, all.subspan(peer * mine.size(), mine.size()));
    }
  }
  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    for (const auto& [peer, bytes, on] : sends) post_.send({1 + on, rank_, peer}, bytes);
    for (const auto& [peer, bytes, on] : receives) post_.receive({1 + on, peer, rank_}, bytes);
  }
  [[noreturn]] void abort() override { std::abort(); }

 private:
  const Cluster& cluster_;
  PostOffice& post_;
  int rank_;
};

}  // namespace

void run_ranks(const Cluster& cluster, const std::function<void(ProcessGroup&)>& rank_main) {
  PostOffice post;
  std::vector<std::thread> threads;
  threads.reserve(cluster.ranks);
  for (int rank = 0; rank < cluster.ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        ThreadGroup group(cluster, post, rank);
        rank_main(group);
      } catch (...) {
        post.fail(std::current_exception());
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  post.rethrow();
}

}  // namespace flatshard::test
