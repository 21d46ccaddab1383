// bfloat16 is the upper half of a float. It is computed in float, and rounded to the nearest.

#ifndef HOROVOD_BFLOAT16_H
#define HOROVOD_BFLOAT16_H

#include <cstdint>
#include <cstring>

#if HAVE_MPI
#define OMPI_SKIP_MPICXX
#include "mpi.h"
#endif

namespace horovod {
namespace common {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  BFloat16(float number) {
    uint32_t wide;
    std::memcpy(&wide, &number, sizeof(wide));
    const uint32_t to_the_nearest_even = 0x7FFF + ((wide >> 16) & 1);
    const uint16_t not_a_number = 0x7FC0; // rounding could turn it into infinity or zero
    bits = number == number ? (wide + to_the_nearest_even) >> 16 : not_a_number;
  }

  operator float() const {
    const uint32_t wide = static_cast<uint32_t>(bits) << 16;
    float number;
    std::memcpy(&number, &wide, sizeof(number));
    return number;
  }
};

#if HAVE_MPI
inline void AddBFloat16(void* terms, void* sums, int* count, MPI_Datatype*) {
  const BFloat16* term = static_cast<BFloat16*>(terms);
  BFloat16* sum = static_cast<BFloat16*>(sums);
  for (int index = 0; index < *count; ++index) {
    sum[index] = sum[index] + term[index];
  }
}

// It is made once, as MPI starts only once in a process.
inline MPI_Op MPIBFloat16Sum() {
  static MPI_Op sum = MPI_OP_NULL;
  if (sum == MPI_OP_NULL) {
    MPI_Op_create(&AddBFloat16, /*commute=*/1, &sum);
  }
  return sum;
}
#endif

} // namespace common
} // namespace horovod

#endif // HOROVOD_BFLOAT16_H
