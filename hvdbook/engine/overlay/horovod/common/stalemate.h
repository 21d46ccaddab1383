// Notices when every rank waits for a collective that the others have not sent.
//
// PyTorch's backward() waits for the other ranks' gradients. A script may have a rank do
// something else first, such as an allreduce that the waiting ranks reach only after backward().
// That wait must then end, and it must never end merely because a rank is slow.

#ifndef HOROVOD_STALEMATE_H
#define HOROVOD_STALEMATE_H

#include <atomic>
#include <memory>

#include "common.h"

namespace horovod {
namespace common {
namespace stalemate {

// A collective that all ranks have sent is under way after at most a few cycles.
constexpr int CYCLES_OF_PATIENCE = 10;
constexpr int NOT_WAITING = -1;

inline std::atomic<int> cycles_waited{NOT_WAITING};
// The stalemates so far. All ranks count one in the same cycle.
inline std::atomic<int> count{0};
// Each collective that is under way holds a copy. On a GPU, it may outlast many cycles.
inline const std::shared_ptr<int> under_way = std::make_shared<int>();

inline void BeginWaiting() { cycles_waited = 0; }

inline void EndWaiting() { cycles_waited = NOT_WAITING; }

inline void NoteUnderWay(TensorTableEntry& entry) {
  entry.callback = [token = under_way, callback = entry.callback](const Status& status) {
    if (callback) {
      callback(status);
    }
  };
}

// For the background thread to call once in each cycle.
inline bool ThisRankIsStuck() {
  int waited = cycles_waited;
  if (waited == NOT_WAITING) {
    return false;
  }
  int next = under_way.use_count() > 1 ? 0 : waited + 1;
  bool stuck = next >= CYCLES_OF_PATIENCE;
  if (stuck) {
    next = CYCLES_OF_PATIENCE;
  }
  bool still_waiting = cycles_waited.compare_exchange_strong(waited, next);
  return still_waiting && stuck;
}

inline void AllRanksAreStuck() {
  int waited = CYCLES_OF_PATIENCE;
  cycles_waited.compare_exchange_strong(waited, 0);
  ++count;
}

} // namespace stalemate
} // namespace common
} // namespace horovod

#endif // HOROVOD_STALEMATE_H
