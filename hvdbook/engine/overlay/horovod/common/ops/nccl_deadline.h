// Ends the process if NCCL does not shut down. It would wait for ever for an operation whose link
// is cut, and to abort that operation would hand its unfinished sum to the script as a result.

#ifndef HOROVOD_NCCL_DEADLINE_H
#define HOROVOD_NCCL_DEADLINE_H

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

namespace horovod {
namespace common {

// It must be destroyed within the limit.
class NcclDeadline {
public:
  explicit NcclDeadline(std::chrono::seconds limit = std::chrono::seconds(60))
      : watcher_(Watch, met_.get_future(), limit) {}

  ~NcclDeadline() {
    met_.set_value();
    watcher_.join();
  }

private:
  static void Watch(std::future<void> met, std::chrono::seconds limit) {
    if (met.wait_for(limit) == std::future_status::ready) return;
    std::fputs("Horovod: NCCL cannot finish, as a host or a link is down. Ending this rank.\n",
               stderr);
    std::_Exit(1);
  }

  std::promise<void> met_;
  std::thread watcher_;
};

} // namespace common
} // namespace horovod

#endif // HOROVOD_NCCL_DEADLINE_H
