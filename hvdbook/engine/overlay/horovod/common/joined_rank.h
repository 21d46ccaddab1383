// How a rank that has called join() stands in for itself in the others' collectives.

#ifndef HOROVOD_JOINED_RANK_H
#define HOROVOD_JOINED_RANK_H

#include <algorithm>
#include <atomic>
#include <limits>
#include <memory>
#include <mutex>
#include <vector>

#include "common.h"
#include "message.h"
#include "operations.h"
#include "process_set.h"

#if HAVE_CUDA
#include <cuda_runtime.h>
#endif

namespace horovod {
namespace common {
namespace joined_rank {

template <typename T> struct Identities {
  using Limits = std::numeric_limits<T>;
  T of_min = Limits::has_infinity ? Limits::infinity() : Limits::max();
  T of_max = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  T of_product = 1;
};

constexpr Identities<uint16_t> FLOAT16_BITS = {0x7C00, 0xFC00, 0x3C00};

template <typename T>
void Fill(const TensorTableEntry& entry, ReduceOp op, Identities<T> identities = {}) {
  const T identity = op == ReduceOp::MIN   ? identities.of_min
                     : op == ReduceOp::MAX ? identities.of_max
                                           : identities.of_product;
  T* numbers = static_cast<T*>(const_cast<void*>(entry.tensor->data()));
  const size_t count = entry.tensor->shape().num_elements();
  if (entry.device == CPU_DEVICE_ID) {
    std::fill_n(numbers, count, identity);
    return;
  }
#if HAVE_CUDA
  const std::vector<T> on_the_host(count, identity);
  cudaSetDevice(entry.device);
  cudaMemcpy(numbers, on_the_host.data(), count * sizeof(T), cudaMemcpyHostToDevice);
  cudaStreamSynchronize(nullptr);
#endif
}

// The entries hold zeros, which are right for a sum and an average.
inline void ContributeTheIdentity(Response& response, const std::vector<TensorTableEntry>& entries) {
  const ReduceOp op = response.reduce_op();
  const bool zero_is_neutral = op != ReduceOp::MIN && op != ReduceOp::MAX && op != ReduceOp::PRODUCT;
  if (response.response_type() != Response::ALLREDUCE || zero_is_neutral) {
    return;
  }
  response.set_prescale_factor(1.0);
  for (const TensorTableEntry& entry : entries) {
    switch (response.tensor_type()) {
    case HOROVOD_BOOL:     // not reduced
    case HOROVOD_BFLOAT16: // only summed
      break;
    case HOROVOD_UINT8:
      Fill<uint8_t>(entry, op);
      break;
    case HOROVOD_INT8:
      Fill<int8_t>(entry, op);
      break;
    case HOROVOD_UINT16:
      Fill<uint16_t>(entry, op);
      break;
    case HOROVOD_INT16:
      Fill<int16_t>(entry, op);
      break;
    case HOROVOD_INT32:
      Fill<int32_t>(entry, op);
      break;
    case HOROVOD_INT64:
      Fill<int64_t>(entry, op);
      break;
    case HOROVOD_FLOAT16:
      Fill(entry, op, FLOAT16_BITS);
      break;
    case HOROVOD_FLOAT32:
      Fill<float>(entry, op);
      break;
    case HOROVOD_FLOAT64:
      Fill<double>(entry, op);
      break;
    }
  }
}

// The coordinator refuses the other collectives, but never sees one that is in the cache.
inline bool CanTakePartIn(const Response& response) {
  const auto type = response.response_type();
  return type == Response::ALLREDUCE || type == Response::ADASUM;
}

// Joins this rank's other process sets too. Returns the callback for the global set's join:
// `callback` runs once all of them are over.
inline StatusCallback JoinTheOtherSets(ProcessSetTable& table, std::shared_ptr<OpContext> context,
                                       int device, StatusCallback callback) {
  std::lock_guard<std::recursive_mutex> lock(table.mutex);
  std::vector<int32_t> others;
  for (const int32_t id : table.Ids()) {
    if (id != 0 && table.Get(id).IsCurrentProcessIncluded()) {
      others.push_back(id);
    }
  }
  const auto unfinished = std::make_shared<std::atomic<size_t>>(others.size() + 1);
  const StatusCallback finish_one = [unfinished, callback](const Status& status) {
    if (--*unfinished == 0) {
      callback(status);
    }
  };
  for (const int32_t id : others) {
    const Status status = EnqueueJoin(context, nullptr, {}, JOIN_TENSOR_NAME, device, finish_one, id);
    if (!status.ok()) {
      finish_one(status);
    }
  }
  return finish_one;
}

} // namespace joined_rank
} // namespace common
} // namespace horovod

#endif // HOROVOD_JOINED_RANK_H
