// Scales and combines arrays, in loops that are plain enough for the compiler to vectorise.

#ifndef HOROVOD_SHARED_MEMORY_ARITHMETIC_H
#define HOROVOD_SHARED_MEMORY_ARITHMETIC_H

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#if __AVX__ && __F16C__
#include <immintrin.h>
#endif

#include "../bfloat16.h"
#include "../half.h"
#include "../message.h"

namespace horovod {
namespace common {
namespace shared_memory {

struct Float16 {
  unsigned short bits;
};

// Float16 and BFloat16 are computed in float, and rounded once at the end.
template <typename T> using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

// So many numbers are worked on at a time, which keeps them in the nearest cache.
constexpr size_t BLOCK = 1024;

// Returns the numbers in their wide type, for which it may use `room`.
template <typename T> const T* Widened(const T* numbers, size_t count, T* room) { return numbers; }

inline const float* Widened(const Float16* numbers, size_t count, float* room) {
  size_t index = 0;
#if __AVX__ && __F16C__
  for (; index + 8 <= count; index += 8) {
    const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(numbers + index));
    _mm256_storeu_ps(room + index, _mm256_cvtph_ps(eight));
  }
#endif
  for (; index < count; ++index) {
    HalfBits2Float(&numbers[index].bits, room + index);
  }
  return room;
}

inline const float* Widened(const BFloat16* numbers, size_t count, float* room) {
  std::copy_n(numbers, count, room);
  return room;
}

// An integer is multiplied as a double and then cut, as in Horovod's other operations.
template <typename T> void StoreScaled(const T* numbers, size_t count, double factor, T* output) {
  if (factor == 1.0) { // a double cannot hold every int64
    std::copy_n(numbers, count, output);
    return;
  }
  const std::conditional_t<std::is_integral_v<T>, double, T> multiplier = factor;
  for (size_t index = 0; index < count; ++index) {
    output[index] = multiplier * numbers[index];
  }
}

inline void StoreScaled(const float* numbers, size_t count, double factor, Float16* output) {
  const float multiplier = factor;
  size_t index = 0;
#if __AVX__ && __F16C__
  for (; index + 8 <= count; index += 8) {
    const __m256 scaled = _mm256_mul_ps(_mm256_loadu_ps(numbers + index), _mm256_set1_ps(multiplier));
    const __m128i eight = _mm256_cvtps_ph(scaled, _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(output + index), eight);
  }
#endif
  for (; index < count; ++index) {
    const float scaled = multiplier * numbers[index];
    Float2HalfBits(&scaled, &output[index].bits);
  }
}

inline void StoreScaled(const float* numbers, size_t count, double factor, BFloat16* output) {
  const float multiplier = factor;
  for (size_t index = 0; index < count; ++index) {
    output[index] = multiplier * numbers[index];
  }
}

template <typename T> void CopyScaled(const T* input, size_t count, double factor, T* output) {
  if (factor == 1.0) {
    std::copy_n(input, count, output);
    return;
  }
  Wide<T> room[BLOCK];
  for (size_t start = 0; start < count; start += BLOCK) {
    const size_t length = std::min(BLOCK, count - start);
    StoreScaled(Widened(input + start, length, room), length, factor, output + start);
  }
}

template <typename T>
void CombineTwo(ReduceOp op, const T* left, const T* right, size_t count, T* output) {
  const auto for_each_pair = [=](auto combine) {
    for (size_t index = 0; index < count; ++index) {
      output[index] = combine(left[index], right[index]);
    }
  };
  // Only NaN differs from itself. It is the minimum and the maximum, whichever rank has it.
  if (op == ReduceOp::MIN) {
    for_each_pair([](T first, T second) { return second < first || second != second ? second : first; });
  } else if (op == ReduceOp::MAX) {
    for_each_pair([](T first, T second) { return second > first || second != second ? second : first; });
  } else if (op == ReduceOp::PRODUCT) {
    for_each_pair([](T first, T second) { return first * second; });
  } else {
    for_each_pair([](T first, T second) { return first + second; });
  }
}

// Combines `count` numbers of each input, from `offset` on, and multiplies by the factor.
// The order is always that of the inputs. So a result does not depend on the rank that computes
// it, or on the tensors that happen to travel with it.
template <typename T>
void Combine(ReduceOp op, const std::vector<const T*>& inputs, size_t offset, size_t count,
             double factor, T* output) {
  Wide<T> total[BLOCK];
  Wide<T> room[BLOCK];
  for (size_t start = 0; start < count; start += BLOCK) {
    const size_t length = std::min(BLOCK, count - start);
    const Wide<T>* so_far = Widened(inputs[0] + offset + start, length, total);
    for (size_t member = 1; member < inputs.size(); ++member) {
      const Wide<T>* next = Widened(inputs[member] + offset + start, length, room);
      CombineTwo(op, so_far, next, length, total);
      so_far = total;
    }
    StoreScaled(so_far, length, factor, output + start);
  }
}

} // namespace shared_memory
} // namespace common
} // namespace horovod

#endif // HOROVOD_SHARED_MEMORY_ARITHMETIC_H
