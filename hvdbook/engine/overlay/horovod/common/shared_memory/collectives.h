// Collectives among the ranks of one host. Data of any size passes through a box at a time.

#ifndef HOROVOD_SHARED_MEMORY_COLLECTIVES_H
#define HOROVOD_SHARED_MEMORY_COLLECTIVES_H

#include "arithmetic.h"
#include "mailboxes.h"

namespace horovod {
namespace common {
namespace shared_memory {

// A tensor, or a part of one. Its input and output may be the same.
template <typename T> struct Piece {
  const T* input;
  T* output;
  size_t count;
  size_t offset = 0; // in the box
};

// What fills a box once. Tensors go straight into it, and so need no fusion buffer.
template <typename T> struct Load {
  std::vector<Piece<T>> pieces;
  size_t count = 0;
};

struct Reduction {
  ReduceOp op;
  double prescale;
  double postscale;
};

template <typename T> std::vector<Load<T>> SplitIntoLoads(const std::vector<Piece<T>>& tensors) {
  const size_t capacity = BOX_BYTES / sizeof(T);
  std::vector<Load<T>> loads;
  for (const Piece<T>& tensor : tensors) {
    for (size_t start = 0; start < tensor.count;) {
      if (loads.empty() || loads.back().count == capacity) {
        loads.emplace_back();
      }
      Load<T>& load = loads.back();
      const size_t count = std::min(tensor.count - start, capacity - load.count);
      load.pieces.push_back({tensor.input + start, tensor.output + start, count, load.count});
      load.count += count;
      start += count;
    }
  }
  return loads;
}

template <typename T> void Pack(const Load<T>& load, double factor, T* box) {
  for (const Piece<T>& piece : load.pieces) {
    CopyScaled(piece.input, piece.count, factor, box + piece.offset);
  }
}

// Copies the numbers from `begin` up to `end` in the box to their tensors.
template <typename T> void Unpack(const Load<T>& load, const T* box, size_t begin, size_t end) {
  for (const Piece<T>& piece : load.pieces) {
    const size_t from = std::max(begin, piece.offset);
    const size_t to = std::min(end, piece.offset + piece.count);
    if (from < to) {
      std::copy(box + from, box + to, piece.output + (from - piece.offset));
    }
  }
}

template <typename T> std::vector<const T*> AllInboxes(const Mailboxes& boxes) {
  std::vector<const T*> inboxes;
  for (int member = 0; member < boxes.Size(); ++member) {
    inboxes.push_back(boxes.Inbox<T>(member));
  }
  return inboxes;
}

// Each member combines the whole load for itself.
template <typename T>
void CombineWhole(const Mailboxes& boxes, const Load<T>& load, const Reduction& reduction) {
  const auto inboxes = AllInboxes<T>(boxes);
  for (const Piece<T>& piece : load.pieces) {
    Combine(reduction.op, inboxes, piece.offset, piece.count, reduction.postscale, piece.output);
  }
}

// Each member combines one share for all. That divides the work, and takes a second exchange.
template <typename T>
void CombineInShares(Mailboxes& boxes, const Load<T>& load, const Reduction& reduction) {
  const auto start_of_share = [&](int member) { return load.count * member / boxes.Size(); };
  const size_t start = start_of_share(boxes.Me());
  const size_t count = start_of_share(boxes.Me() + 1) - start;
  T* results = boxes.Outbox<T>() + start;
  Combine(reduction.op, AllInboxes<T>(boxes), start, count, reduction.postscale, results);
  boxes.Exchange();
  for (int member = 0; member < boxes.Size(); ++member) {
    Unpack(load, boxes.Inbox<T>(member), start_of_share(member), start_of_share(member + 1));
  }
}

template <typename T>
void Allreduce(Mailboxes& boxes, const std::vector<Piece<T>>& tensors, const Reduction& reduction) {
  const size_t bytes_worth_an_exchange = 256 << 10;
  for (const Load<T>& load : SplitIntoLoads(tensors)) {
    Pack(load, reduction.prescale, boxes.Outbox<T>());
    boxes.Exchange();
    const size_t bytes_to_read = load.count * sizeof(T) * boxes.Size();
    if (boxes.Size() <= 2 || bytes_to_read <= bytes_worth_an_exchange) {
      CombineWhole(boxes, load, reduction);
    } else {
      CombineInShares(boxes, load, reduction);
    }
  }
}

// Every member's outputs get the inputs of member 0, times the factor.
template <typename T>
void Broadcast(Mailboxes& boxes, const std::vector<Piece<T>>& tensors, double factor) {
  for (const Load<T>& load : SplitIntoLoads(tensors)) {
    if (boxes.Me() == 0) {
      Pack(load, factor, boxes.Outbox<T>());
    }
    boxes.Exchange();
    Unpack(load, boxes.Inbox<T>(0), 0, load.count);
  }
}

// In each cycle, the ranks find out with this which tensors all of them have ready.
inline void BitwiseAnd(Mailboxes& boxes, long long* words, size_t count) {
  const size_t capacity = BOX_BYTES / sizeof(long long);
  for (size_t start = 0; start < count; start += capacity) {
    const size_t length = std::min(capacity, count - start);
    std::copy_n(words + start, length, boxes.Outbox<long long>());
    boxes.Exchange();
    for (const long long* inbox : AllInboxes<long long>(boxes)) {
      for (size_t index = 0; index < length; ++index) {
        words[start + index] &= inbox[index];
      }
    }
  }
}

} // namespace shared_memory
} // namespace common
} // namespace horovod

#endif // HOROVOD_SHARED_MEMORY_COLLECTIVES_H
