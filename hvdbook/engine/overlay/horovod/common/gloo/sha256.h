// SHA-256 (FIPS 180-4) and its HMAC (RFC 2104), so that a build needs no library for them.

#ifndef HOROVOD_GLOO_SHA256_H
#define HOROVOD_GLOO_SHA256_H

#include <array>
#include <cmath>
#include <cstdint>
#include <string>

namespace horovod {
namespace sha256 {

constexpr size_t kBlockBytes = 64;
using State = std::array<uint32_t, 8>;

// The first 32 bits after the point of the square roots, and of the cube roots, of the primes.
struct Constants {
  State start;
  std::array<uint32_t, 64> rounds;

  Constants() {
    size_t found = 0;
    for (int number = 2; found < rounds.size(); ++number) {
      if (!IsPrime(number)) continue;
      if (found < start.size()) start[found] = Fraction(std::sqrt(number));
      rounds[found++] = Fraction(std::cbrt(number));
    }
  }

  static bool IsPrime(int number) {
    for (int divisor = 2; divisor < number; ++divisor) {
      if (number % divisor == 0) return false;
    }
    return true;
  }

  static uint32_t Fraction(double root) {
    return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
  }
};

inline uint32_t Rotated(uint32_t word, int bits) { return (word >> bits) | (word << (32 - bits)); }

inline void AppendBigEndian(std::string& text, uint64_t number, int bytes) {
  for (int shift = 8 * (bytes - 1); shift >= 0; shift -= 8) {
    text += static_cast<char>(number >> shift);
  }
}

inline std::array<uint32_t, 64> Schedule(const char* block) {
  std::array<uint32_t, 64> words{};
  for (size_t byte = 0; byte < kBlockBytes; ++byte) {
    words[byte / 4] = (words[byte / 4] << 8) | static_cast<uint8_t>(block[byte]);
  }
  for (size_t index = 16; index < words.size(); ++index) {
    const uint32_t early = words[index - 15];
    const uint32_t late = words[index - 2];
    const uint32_t sigma0 = Rotated(early, 7) ^ Rotated(early, 18) ^ (early >> 3);
    const uint32_t sigma1 = Rotated(late, 17) ^ Rotated(late, 19) ^ (late >> 10);
    words[index] = words[index - 16] + sigma0 + words[index - 7] + sigma1;
  }
  return words;
}

inline void Absorb(State& state, const char* block, const Constants& constants) {
  const auto words = Schedule(block);
  State working = state;
  for (size_t round = 0; round < words.size(); ++round) {
    const auto [a, b, c, d, e, f, g, h] = working;  // the standard's names
    const uint32_t sum0 = Rotated(a, 2) ^ Rotated(a, 13) ^ Rotated(a, 22);
    const uint32_t sum1 = Rotated(e, 6) ^ Rotated(e, 11) ^ Rotated(e, 25);
    const uint32_t choice = (e & f) ^ (~e & g);
    const uint32_t majority = (a & b) ^ (a & c) ^ (b & c);
    const uint32_t mixed = h + sum1 + choice + constants.rounds[round] + words[round];
    working = {mixed + sum0 + majority, a, b, c, d + mixed, e, f, g};
  }
  for (size_t index = 0; index < state.size(); ++index) state[index] += working[index];
}

inline std::string Digest(std::string message) {
  static const Constants constants;
  const uint64_t bits = 8 * message.size();
  message += '\x80';
  while ((message.size() + sizeof bits) % kBlockBytes != 0) message += '\0';
  AppendBigEndian(message, bits, sizeof bits);

  State state = constants.start;
  for (size_t offset = 0; offset < message.size(); offset += kBlockBytes) {
    Absorb(state, &message[offset], constants);
  }
  std::string digest;
  for (const uint32_t word : state) AppendBigEndian(digest, word, sizeof word);
  return digest;
}

inline std::string Hmac(std::string key, const std::string& message) {
  if (key.size() > kBlockBytes) key = Digest(key);
  key.resize(kBlockBytes);
  std::string inner;
  std::string outer;
  for (const char byte : key) {
    inner += static_cast<char>(byte ^ 0x36);
    outer += static_cast<char>(byte ^ 0x5c);
  }
  return Digest(outer + Digest(inner + message));
}

inline std::string Hex(const std::string& bytes) {
  const char digits[] = "0123456789abcdef";
  std::string text;
  for (const uint8_t byte : bytes) {
    text += digits[byte / 16];
    text += digits[byte % 16];
  }
  return text;
}

} // namespace sha256
} // namespace horovod

#endif // HOROVOD_GLOO_SHA256_H
