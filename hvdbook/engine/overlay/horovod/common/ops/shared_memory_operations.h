// Allreduce of CPU tensors through shared memory. What it does not take goes on to Gloo or MPI.

#ifndef HOROVOD_SHARED_MEMORY_OPERATIONS_H
#define HOROVOD_SHARED_MEMORY_OPERATIONS_H

#include <utility>

#include "../shared_memory/collectives.h"
#include "../shared_memory/host_group.h"
#include "collective_operations.h"

#if HAVE_GLOO
#include "gloo_operations.h"
#endif

namespace horovod {
namespace common {

#if HAVE_GLOO
IGlooAlgorithms* GetAlgorithmsForType(DataType dtype, GlooContext* gloo_context);
#endif

namespace shared_memory {

// Calls `use` with a number of that type. It returns false if the type is not one of ours.
template <typename Use> bool WithType(DataType type, Use use) {
  switch (type) {
  case HOROVOD_UINT8:
    use(uint8_t{});
    return true;
  case HOROVOD_INT8:
    use(int8_t{});
    return true;
  case HOROVOD_INT32:
    use(int32_t{});
    return true;
  case HOROVOD_INT64:
    use(int64_t{});
    return true;
  case HOROVOD_FLOAT16:
    use(Float16{});
    return true;
  case HOROVOD_BFLOAT16:
    use(BFloat16{});
    return true;
  case HOROVOD_FLOAT32:
    use(float{});
    return true;
  case HOROVOD_FLOAT64:
    use(double{});
    return true;
  default:
    return false;
  }
}

// Every rank's tensors, as a rank that has joined has none of its own.
inline bool IsOnCpus(const Response& response) {
  const auto& devices = response.devices();
  return std::all_of(devices.begin(), devices.end(),
                     [](int device) { return device == CPU_DEVICE_ID; });
}

inline bool NeedsNoPause(const Response& last, const ProcessSet& process_set) {
  return process_set.controller->host_group.needs_no_pause && IsOnCpus(last);
}

class AllreduceOperation : public AllreduceOp {
public:
  using AllreduceOp::AllreduceOp;
  using Entries = std::vector<TensorTableEntry>;

  bool Enabled(const ParameterManager&, const Entries& entries,
               const Response& response) const override {
    const bool shares_memory = SetOf(entries).controller->host_group.reach != Reach::NONE;
    const bool is_our_type = WithType(entries[0].tensor->dtype(), [](auto) {});
    return shares_memory && is_our_type && IsOnCpus(response);
  }

  Status Execute(Entries& entries, const Response& response) override {
    WaitForData(entries);
    Controller& controller = *SetOf(entries).controller;
    Reduction reduction = {response.reduce_op(), response.prescale_factor(),
                           response.postscale_factor()};
    if (reduction.op == ReduceOp::AVERAGE) {
      reduction.op = ReduceOp::SUM;
      reduction.postscale /= controller.GetSize();
    }
    WithType(entries[0].tensor->dtype(), [&](auto number) {
      using T = decltype(number);
      if (controller.host_group.reach == Reach::ALL) {
        ReduceOnThisHost(entries, PiecesOf<T>(entries), reduction);
      } else {
        ReduceAcrossHosts<T>(entries, reduction);
      }
    });
    return Status::OK();
  }

private:
  ProcessSet& SetOf(const Entries& entries) const {
    return global_state_->process_set_table.Get(entries[0].process_set_id);
  }

  Mailboxes& BoxesOf(const Entries& entries) const {
    return *SetOf(entries).controller->host_group.boxes;
  }

  template <typename T> static std::vector<Piece<T>> PiecesOf(const Entries& entries) {
    std::vector<Piece<T>> pieces;
    for (const TensorTableEntry& entry : entries) {
      const T* input = static_cast<const T*>(entry.tensor->data());
      T* output = static_cast<T*>(const_cast<void*>(entry.output->data()));
      pieces.push_back({input, output, static_cast<size_t>(entry.tensor->size()) / sizeof(T)});
    }
    return pieces;
  }

  template <typename T>
  void ReduceOnThisHost(const Entries& entries, const std::vector<Piece<T>>& pieces,
                        const Reduction& reduction) {
    global_state_->timeline.ActivityStartAll(entries, "SHARED_MEMORY_ALLREDUCE");
    Allreduce(BoxesOf(entries), pieces, reduction);
    global_state_->timeline.ActivityEndAll(entries);
  }

  // Each host makes its sum, the leaders add those up, and each leader hands out the result.
  template <typename T> void ReduceAcrossHosts(Entries& entries, const Reduction& reduction) {
    Mailboxes& boxes = BoxesOf(entries);
    const bool is_leader = boxes.Me() == 0;
    std::vector<Piece<T>> to_the_leader = PiecesOf<T>(entries);
    std::vector<Piece<T>> from_the_leader = to_the_leader;
    T* next_sum = is_leader ? RoomForTheSums<T>(entries) : nullptr;
    for (size_t index = 0; is_leader && index < entries.size(); ++index) {
      to_the_leader[index].output = next_sum;
      from_the_leader[index].input = next_sum;
      next_sum += to_the_leader[index].count;
    }

    ReduceOnThisHost(entries, to_the_leader, {reduction.op, reduction.prescale, 1.0});

    Timeline& timeline = global_state_->timeline;
    timeline.ActivityStartAll(entries, GLOO_ALLREDUCE);
    if (is_leader) {
      ReduceAmongLeaders(entries, to_the_leader[0].output, reduction.op);
    }
    boxes.ExchangeWithoutTimeout();
    timeline.ActivityEndAll(entries);

    timeline.ActivityStartAll(entries, "SHARED_MEMORY_BROADCAST");
    Broadcast(boxes, from_the_leader, reduction.postscale);
    timeline.ActivityEndAll(entries);
  }

  // Gloo needs them in one piece.
  template <typename T> T* RoomForTheSums(const Entries& entries) {
    const TensorTableEntry& first = entries[0];
    if (entries.size() == 1) {
      return static_cast<T*>(const_cast<void*>(first.output->data()));
    }
    const auto buffer = global_state_->fusion_buffer.GetBuffer(
        first.device, first.context->framework(), global_state_->current_nccl_stream);
    return static_cast<T*>(const_cast<void*>(buffer->AccessData(first.context)));
  }

  void ReduceAmongLeaders(Entries& entries, void* sums, ReduceOp op) {
#if HAVE_GLOO // without it, no group reaches across hosts
    GlooContext leaders;
    leaders.ctx = SetOf(entries).gloo_context.cross_ctx;
    const std::unique_ptr<IGlooAlgorithms> gloo(
        GetAlgorithmsForType(entries[0].tensor->dtype(), &leaders));
    try {
      gloo->Allreduce(sums, NumElements(entries), op);
    } catch (...) {
      BoxesOf(entries).GiveUp();
      throw;
    }
#endif
  }
};

} // namespace shared_memory
} // namespace common
} // namespace horovod

#endif // HOROVOD_SHARED_MEMORY_OPERATIONS_H
