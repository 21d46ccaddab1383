// Lets the ranks of one host show each other a block of bytes at a time.
//
// Each member writes to its Outbox() and calls Exchange(), which returns when all have done so.
// Until its next Exchange(), it may then read what any member wrote, in Inbox(member).
// Every member has two boxes, which take turns. So one is written while the other is still read.

#ifndef HOROVOD_SHARED_MEMORY_MAILBOXES_H
#define HOROVOD_SHARED_MEMORY_MAILBOXES_H

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <optional>
#include <vector>

#include "memory_file.h"

namespace horovod {
namespace common {
namespace shared_memory {

// Small enough to stay in the cache, and large enough that waking each other costs little.
constexpr size_t BOX_BYTES = 1 << 20;
constexpr size_t CACHE_LINE = 64;

using Timeout = std::optional<std::chrono::milliseconds>; // none: wait as long as the others live

class Mailboxes {
public:
  static size_t BytesFor(size_t members) { return sizeof(Barrier) + members * sizeof(Member); }

  // `ranks` has each member's rank in the job, for error messages.
  Mailboxes(std::unique_ptr<MemoryFile> file, int me, std::vector<int> ranks, Timeout timeout)
      : file_(std::move(file)), me_(me), ranks_(std::move(ranks)), timeout_(timeout),
        barrier_(*reinterpret_cast<Barrier*>(file_->Start())),
        members_(reinterpret_cast<Member*>(file_->Start() + sizeof(Barrier))) {
    file_->ShowPresence(me_);
  }

  int Me() const { return me_; }
  int Size() const { return ranks_.size(); }

  template <typename T> T* Outbox() {
    return reinterpret_cast<T*>(members_[me_].boxes[(round_ + 1) % 2]);
  }

  template <typename T> const T* Inbox(int member) const {
    return reinterpret_cast<const T*>(members_[member].boxes[round_ % 2]);
  }

  void Exchange() { WaitAtTheBarrier(timeout_); }

  // For when a member has other work first, with a timeout of its own.
  void ExchangeWithoutTimeout() { WaitAtTheBarrier(std::nullopt); }

  // After a failure the members are out of step. This makes every exchange fail, for all of them.
  void GiveUp() { NoteFailure({Cause::GAVE_UP, me_}); }

private:
  enum class Cause : int32_t { NONE, GONE, SILENT, GAVE_UP };

  struct alignas(8) Failure {
    Cause cause;
    int32_t member;
  };

  // These two lie in the shared memory, which starts as zeros.
  struct alignas(CACHE_LINE) Barrier {
    std::atomic<uint32_t> arrivals; // in the round that is under way
    std::atomic<uint32_t> finished_round;
    std::atomic<Failure> first_failure;
  };

  struct Member {
    std::atomic<uint32_t> reached_round;
    alignas(CACHE_LINE) char boxes[2][BOX_BYTES];
  };

  static_assert(std::atomic<Failure>::is_always_lock_free, "A lock would not span processes.");

  void WaitAtTheBarrier(Timeout timeout) {
    ThrowAnyFailure();
    members_[me_].reached_round = ++round_;
    if (++barrier_.arrivals < ranks_.size()) {
      WaitForTheOthers(timeout);
      return;
    }
    barrier_.arrivals = 0;
    barrier_.finished_round = round_;
    syscall(SYS_futex, &barrier_.finished_round, FUTEX_WAKE, INT_MAX);
  }

  bool RoundIsFinished() const { return barrier_.finished_round == round_; }

  // Asleep, and never spinning: the awaited rank may need this very core.
  void WaitForTheOthers(Timeout timeout) {
    using Clock = std::chrono::steady_clock;
    const timespec between_checks = {0, 20'000'000};
    Clock::duration waited{};
    while (true) {
      const auto fell_asleep = Clock::now();
      syscall(SYS_futex, &barrier_.finished_round, FUTEX_WAIT, round_ - 1, &between_checks);
      if (RoundIsFinished()) {
        return;
      }
      // The time for which a whole job was suspended, as by Ctrl-Z, must not count.
      waited += std::min<Clock::duration>(Clock::now() - fell_asleep, std::chrono::seconds(1));
      CheckOnTheOthers(timeout && waited > *timeout);
      ThrowAnyFailure();
    }
  }

  void CheckOnTheOthers(bool time_is_up) {
    for (int member = 0; member < Size(); ++member) {
      // In this order, because a member may finish the round and leave at any moment.
      if (member != me_ && !file_->IsPresent(member) && !RoundIsFinished()) {
        NoteFailure({Cause::GONE, member});
      }
    }
    if (!time_is_up) {
      return;
    }
    for (int member = 0; member < Size(); ++member) {
      if (members_[member].reached_round == round_ - 1) {
        NoteFailure({Cause::SILENT, member});
      }
    }
  }

  void NoteFailure(Failure failure) {
    Failure none = {Cause::NONE, 0};
    barrier_.first_failure.compare_exchange_strong(none, failure);
  }

  void ThrowAnyFailure() const {
    const Failure failure = barrier_.first_failure;
    if (failure.cause == Cause::NONE) {
      return;
    }
    const std::string rank = "Rank " + std::to_string(ranks_[failure.member]);
    if (failure.cause == Cause::GONE) {
      throw std::runtime_error(rank + " has ended while the others were waiting for it.");
    }
    if (failure.cause == Cause::GAVE_UP) {
      throw std::runtime_error(rank + " has lost its connection to another host.");
    }
    throw std::runtime_error("Timed out: " + rank + " does not answer. It may have been stopped. " +
                             "To wait longer, set HOROVOD_GLOO_TIMEOUT_SECONDS.");
  }

  const std::unique_ptr<MemoryFile> file_;
  const int me_;
  const std::vector<int> ranks_;
  const Timeout timeout_;
  Barrier& barrier_;
  Member* const members_;
  uint32_t round_ = 0;
};

} // namespace shared_memory
} // namespace common
} // namespace horovod

#endif // HOROVOD_SHARED_MEMORY_MAILBOXES_H
