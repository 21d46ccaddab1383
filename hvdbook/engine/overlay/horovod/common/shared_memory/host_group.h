// The ranks of a process set that are on one host, and the memory that they share.

#ifndef HOROVOD_SHARED_MEMORY_HOST_GROUP_H
#define HOROVOD_SHARED_MEMORY_HOST_GROUP_H

#include <cstdlib>

#include "../common.h"
#include "../logging.h"
#include "../utils/env_parser.h"
#include "collectives.h"

namespace horovod {
namespace common {
namespace shared_memory {

// Which ranks of a process set an allreduce reaches through shared memory.
enum class Reach : int { NONE = 0, EACH_HOST = 1, ALL = 2 };

struct HostGroup {
  Reach reach = Reach::NONE;
  std::unique_ptr<Mailboxes> boxes;
  // Horovod pauses between its cycles, to gather tensors that then share one trip over the
  // network. On one host a trip takes less time than the pause.
  bool needs_no_pause = false;
};

template <typename Controller> bool AllAgree(Controller& controller, bool yes) {
  std::vector<long long> votes = {yes};
  controller.CrossRankBitwiseAnd(votes, 1);
  return votes[0];
}

// Each host's first rank is its leader. The leaders can add up their hosts' sums if they, and no
// others, make up a "cross" group. That may not be so in a process set.
template <typename Controller> Reach PossibleReach(Controller& controller, bool leaders_can_talk) {
  std::vector<int> pairs;
  controller.Allgather2Ints({controller.GetLocalRank(), controller.GetCrossSize()}, pairs);
  std::vector<int> leaders_cross_sizes;
  for (size_t index = 0; index < pairs.size(); index += 2) {
    if (pairs[index] == 0) {
      leaders_cross_sizes.push_back(pairs[index + 1]);
    }
  }
  const int hosts = leaders_cross_sizes.size();
  if (hosts == controller.GetSize()) { // no two ranks have a host in common
    return Reach::NONE;
  }
  if (hosts == 1) {
    return Reach::ALL;
  }
  const int in_a_full_group =
      std::count(leaders_cross_sizes.begin(), leaders_cross_sizes.end(), hosts);
  return leaders_can_talk && in_a_full_group == hosts ? Reach::EACH_HOST : Reach::NONE;
}

// Runs one step of the set-up, and tells whether it succeeded on all ranks.
template <typename Controller, typename Step> bool AllManage(Controller& controller, Step step) {
  bool managed = true;
  try {
    step();
  } catch (const std::runtime_error& error) {
    const int rank = controller.GetGlobalRanks()[controller.GetRank()];
    LOG(INFO, rank) << "Allreduce goes without shared memory: " << error.what();
    managed = false;
  }
  return AllAgree(controller, managed);
}

// All ranks of the process set call this together, and all get the same reach.
template <typename Controller>
HostGroup FormHostGroup(Controller& controller, bool leaders_can_talk, Timeout timeout) {
  const Reach reach = PossibleReach(controller, leaders_can_talk);
  const bool wanted = GetBoolEnvOrDefault("HOROVOD_SHARED_MEMORY", true);
  if (reach == Reach::NONE || !AllAgree(controller, wanted)) {
    return {};
  }

  std::vector<int> ranks;
  for (const int rank_in_the_set : controller.GetLocalCommRanks()) {
    ranks.push_back(controller.GetGlobalRanks()[rank_in_the_set]);
  }
  const int me = controller.GetLocalRank();
  const size_t bytes = Mailboxes::BytesFor(ranks.size());
  std::unique_ptr<MemoryFile> file;
  Address address;
  const auto make = [&] {
    if (me == 0) {
      file = MemoryFile::Make(bytes, address);
    }
  };
  if (!AllManage(controller, make)) {
    return {};
  }

  controller.Bcast(&address, sizeof(address), 0, Communicator::LOCAL);
  std::unique_ptr<Mailboxes> boxes;
  const auto open = [&] {
    if (me != 0) {
      file = MemoryFile::Open(bytes, address);
    }
    boxes = std::make_unique<Mailboxes>(std::move(file), me, ranks, timeout);
  };
  if (!AllManage(controller, open)) {
    return {};
  }
  const bool pause_is_chosen = std::getenv(HOROVOD_CYCLE_TIME) || std::getenv(HOROVOD_AUTOTUNE);
  return {reach, std::move(boxes), reach == Reach::ALL && !pause_is_chosen};
}

template <typename Controller>
void CrossRankBitwiseAnd(Controller& controller, std::vector<long long>& words, int count) {
  if (controller.host_group.reach == Reach::ALL) {
    BitwiseAnd(*controller.host_group.boxes, words.data(), count);
  } else {
    controller.CrossRankBitwiseAnd(words, count);
  }
}

} // namespace shared_memory
} // namespace common
} // namespace horovod

#endif // HOROVOD_SHARED_MEMORY_HOST_GROUP_H
