// Detects when every rank waits for a collective that the others have not sent.
//
// PyTorch's backward() waits for the other ranks' gradients. A script may have a rank do
// something else first, such as an allreduce that the waiting ranks reach only after backward().
// That wait must then end, and it must never end merely because a rank is slow.

#ifndef HOROVOD_DEADLOCK_H
#define HOROVOD_DEADLOCK_H

#include <atomic>
#include <memory>
#include <mutex>
#include <set>

#include "common.h"

namespace horovod {
namespace common {
namespace deadlock {

// A collective that all ranks have sent is under way after at most a few cycles.
constexpr int CYCLES_OF_PATIENCE = 10;

// The deadlocks so far. All ranks count one in the same cycle.
inline std::atomic<int> count{0};
// Each collective that is under way holds a copy. On a GPU, it may outlast many cycles.
inline const std::shared_ptr<int> under_way = std::make_shared<int>();

inline std::mutex mutex; // guards the three below
inline std::set<int>& awaited_handles = *new std::set<int>; // outlives the background thread
inline size_t training_threads = 1;
inline int cycles_waited = 0;

// A rank is blocked once all of its threads that train are waiting. No other thread calls this.
inline void BeginWaiting(int handle, size_t threads) {
  std::lock_guard<std::mutex> lock(mutex);
  awaited_handles.insert(handle);
  training_threads = threads;
  cycles_waited = 0;
}

inline void EndWaiting(int handle) {
  std::lock_guard<std::mutex> lock(mutex);
  awaited_handles.erase(handle);
}

inline void NoteUnderWay(TensorTableEntry& entry) {
  entry.callback = [token = under_way, callback = entry.callback](const Status& status) {
    if (callback) {
      callback(status);
    }
  };
}

// For the background thread to call once in each cycle.
inline bool ThisRankIsBlocked() {
  std::lock_guard<std::mutex> lock(mutex);
  if (awaited_handles.size() < training_threads || under_way.use_count() > 1) {
    cycles_waited = 0;
  } else if (cycles_waited < CYCLES_OF_PATIENCE) {
    ++cycles_waited;
  }
  return cycles_waited == CYCLES_OF_PATIENCE;
}

inline void AllRanksAreBlocked() {
  std::lock_guard<std::mutex> lock(mutex);
  cycles_waited = 0;
  ++count;
}

} // namespace deadlock
} // namespace common
} // namespace horovod

#endif // HOROVOD_DEADLOCK_H
