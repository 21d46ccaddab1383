// Waits for ranks that reach init() late, before Gloo's own short timeouts start to run.

#ifndef HOROVOD_GLOO_LATE_RANKS_H
#define HOROVOD_GLOO_LATE_RANKS_H

#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "../common.h"
#include "../logging.h"
#include "../utils/env_parser.h"
#include "failed_start.h"
#include "gloo_store.h"

namespace horovod {
namespace common {

inline std::string ArrivalKey(int rank) { return "arrived_" + std::to_string(rank); }

inline void WaitForLateRanks(GlooStore& store, int rank, int size) {
  using namespace std::chrono;
  // An elastic job's launcher does not end the others when a worker dies, so it waits less long.
  const int default_limit = GetBoolEnvOrDefault(HOROVOD_ELASTIC, false) ? 600 : 1800;
  const seconds limit(GetIntEnvOrDefault("HOROVOD_GLOO_TIMEOUT_SECONDS", default_limit));
  const seconds between_notices(30);

  store.set(ArrivalKey(rank), {'1'});
  const auto start = steady_clock::now();
  auto next_notice = between_notices;
  for (int other = 0; other < size; ++other) {
    while (store.get(ArrivalKey(other)).empty()) {
      const auto waited = duration_cast<seconds>(steady_clock::now() - start);
      const std::string notice = "Rank " + std::to_string(other) +
                                 " has not reached hvd.init() after " +
                                 std::to_string(waited.count()) + " s.";
      if (StartIsAbandoned()) {
        throw std::runtime_error(notice + " A worker has ended meanwhile.");
      }
      if (waited >= limit) {
        throw std::runtime_error(notice + " To wait longer, set HOROVOD_GLOO_TIMEOUT_SECONDS.");
      }
      if (waited >= next_notice) {
        LOG(WARNING) << notice << " Rank " << rank << " goes on waiting for it.";
        next_notice += between_notices;
      }
      std::this_thread::sleep_for(milliseconds(waited.count() < 1 ? 10 : 100));
    }
  }
}

} // namespace common
} // namespace horovod

#endif // HOROVOD_GLOO_LATE_RANKS_H
