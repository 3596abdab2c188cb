// Adam on bfloat16 weights, gradients and moments, in one pass. host_adam.py builds and calls it.
// The loop has no branches, so that a compiler vectorizes it.

#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

struct Settings {
  float multiplier, l2, decay, beta1, rest1, beta2, rest2, eps, step_size, root_c2;
};

inline uint32_t bits_of(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

inline float widened(uint32_t half) {
  const uint32_t bits = half << 16;
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

inline uint32_t nearest(float x) {
  const uint32_t bits = bits_of(x), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return x != x ? 0x7FC0 : rounded;
}

// What is below 2^-100, at least the largest bfloat16, or not finite, goes to nearest.
inline uint32_t stochastic(float x, uint32_t word) {
  const uint32_t bits = bits_of(x), drawn = (bits + (word >> 16)) >> 16, plain = nearest(x);
  const int32_t size = bits & 0x7FFFFFFF;
  return (size >= 0x0D800000) & (size < 0x7F7F0000) ? drawn : plain;
}

template <bool kahan>
void update(int64_t count, const uint16_t* __restrict gradients, uint16_t* __restrict weights,
            uint16_t* __restrict first, uint16_t* __restrict second, uint16_t* __restrict compensations,
            const uint32_t* __restrict table, uint32_t offset, uint32_t of_weight, uint32_t of_moment,
            const Settings s) {
  for (int64_t i = 0; i < count; ++i) {
    const float w = widened(weights[i]), scaled = widened(gradients[i]) * s.multiplier;
    const float with_l2 = scaled + w * s.l2, g = s.l2 != 0 ? with_l2 : scaled;
    const float m = widened(first[i]) * s.beta1 + g * s.rest1;
    const float v = widened(second[i]) * s.beta2 + g * g * s.rest2;
    const float step = m / (std::sqrt(v) / s.root_c2 + s.eps) * s.step_size;
    const float with_decay = step + w * s.decay, change = s.decay != 0 ? with_decay : step;
    first[i] = nearest(m);
    second[i] = stochastic(v, (table[i] ^ offset) * of_moment);
    if (kahan) {
      const float owed = widened(nearest(widened(compensations[i]) - change));
      const uint32_t next = nearest(w + owed);
      compensations[i] = nearest(owed + widened(nearest(w - widened(next))));
      weights[i] = next;
    } else {
      weights[i] = stochastic(w - change, (table[i] ^ offset) * of_weight);
    }
  }
}

}  // namespace

// Without compensations the weights are rounded stochastically.
extern "C" void adam(int64_t count, const uint16_t* gradients, uint16_t* weights, uint16_t* first,
                     uint16_t* second, uint16_t* compensations, const uint32_t* table, uint32_t offset,
                     uint32_t of_weight, uint32_t of_moment, const Settings* settings) {
  (compensations ? update<true> : update<false>)(count, gradients, weights, first, second, compensations, table,
                                                 offset, of_weight, of_moment, *settings);
}
