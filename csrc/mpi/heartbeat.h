// Finds the rank that holds a job up. MPI itself would wait for it for ever.
//
// The ranks form a ring, and a thread of each tells the next, a few times a second, how many
// all-gathers it has entered. A rank that falls silent is dead, frozen or cut off. One that still
// speaks but stays out of an all-gather is stuck. Either way the next rank names it and aborts.
// Rank 0 also tells the first rank of every host, since no abort reaches those cut off from it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "mpi/launcher_guard.h"
#include "mpi/requests.h"

namespace flatshard::mpi {

struct Attendance {
  std::atomic<int64_t> entered = 0;
  std::atomic<bool> waiting = false;
};

class Heartbeat {
 public:
  // All ranks make theirs together, and destroy them together. `own` outlives it.
  Heartbeat(MPI_Comm world, const Attendance& own, Seconds timeout);
  ~Heartbeat();

 private:
  struct Watcher {
    int rank;
    int64_t said = 0;
    MPI_Request send = MPI_REQUEST_NULL;
  };
  struct Watched {
    int rank;
    std::string host;
    int64_t heard = 0;
    int64_t arriving = 0;
    MPI_Request receive = MPI_REQUEST_NULL;
    Seconds silent{};
    Seconds absent{};
  };

  void beat();
  // These return whether the farewell has passed.
  bool speak(Watcher& to, bool leaving) const;
  bool listen(Watched& to, Seconds nap) const;
  void accuse(const Watched& suspect) const;

  MPI_Comm ring_ = MPI_COMM_NULL;
  const Attendance& own_;
  Seconds timeout_;
  Seconds patience_;
  Seconds period_;
  std::string host_;
  std::vector<Watcher> watchers_;
  std::vector<Watched> watched_;
  std::optional<LauncherGuard> guard_;  // On the ranks that watch another host.
  std::mutex mutex_;
  std::condition_variable wake_;
  bool leaving_ = false;
  std::thread thread_;
};

}  // namespace flatshard::mpi
