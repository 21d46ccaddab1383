// Lets the workers of an elastic job start again when one of them dies before all are connected.

#ifndef HOROVOD_GLOO_FAILED_START_H
#define HOROVOD_GLOO_FAILED_START_H

#include <chrono>
#include <cstdlib>
#include <thread>

#include "../utils/env_parser.h"
#include "gloo_context.h"
#include "http_store.h"

namespace horovod {
namespace common {

// Whether the launcher has seen a worker end, or ask for a new start.
inline bool StartIsAbandoned() {
  const char* address = std::getenv(HOROVOD_GLOO_RENDEZVOUS_ADDR);
  if (address == nullptr || !GetBoolEnvOrDefault(HOROVOD_ELASTIC, false)) return false;
  const int port = GetIntEnvOrDefault(HOROVOD_GLOO_RENDEZVOUS_PORT, -1);
  return !HTTPStore(address, port, "launcher", 0).get("start_is_abandoned").empty();
}

// After an error in init(). A worker may notice another's death before the launcher does.
inline bool MayStartAgain() {
  if (!GetBoolEnvOrDefault(HOROVOD_ELASTIC, false)) return false;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (!StartIsAbandoned()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return true;
}

} // namespace common
} // namespace horovod

#endif // HOROVOD_GLOO_FAILED_START_H
