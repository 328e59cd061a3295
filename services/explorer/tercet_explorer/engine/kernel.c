// Attention for one new token in each row, on a CPU. kernel.py compiles it, with these defined:
// BFLOAT16 (or float32), DIM (of a head), KV_HEADS, and SHARING (query heads for each key head).
#include <math.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 64
#define INLINE static inline __attribute__((always_inline))

typedef union { float number; uint32_t bits; } word;

#if BFLOAT16
typedef uint16_t stored;
INLINE float widen(stored x) { return (word){.bits = (uint32_t)x << 16}.number; }
INLINE stored narrow(float x) {
  uint32_t bits = (word){.number = x}.bits;
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, ties to even
}
#else
typedef float stored;
INLINE float widen(stored x) { return x; }
INLINE stored narrow(float x) { return x; }
#endif

// exp(x) for x <= 0, to float32's precision. Unlike the library's, it vectorizes.
INLINE float decay(float x) {
  x = x < -80 ? -80 : x;
  int32_t power = x * 1.44269504f - 0.5f;
  float r = x - power * 0.693359375f + power * 2.12194440e-4f;
  float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * (word){.bits = (uint32_t)(power + 127) << 23}.number;
}

// The queries of one key head, and their softmax so far.
typedef struct {
  float query[SHARING][DIM], sum[SHARING][DIM], top[SHARING], total[SHARING];
} state;

// Keys are [positions / BLOCK, DIM, BLOCK], so that a block's scores are made side by side. Values are [positions, DIM].
INLINE void take_in(state *s, const stored *keys, const stored *values, int64_t length) {
  for (int64_t start = 0; start < length; start += BLOCK) {
    int count = length - start < BLOCK ? length - start : BLOCK;
    const stored *k = keys + start * DIM, *v = values + start * DIM;
    for (int head = 0; head < SHARING; head++) {
      float weights[BLOCK] = {0}, sum[DIM], top = s->top[head], total = 0;
      for (int d = 0; d < DIM; d++)
        for (int p = 0; p < BLOCK; p++) weights[p] += s->query[head][d] * widen(k[d * BLOCK + p]);
#pragma omp simd reduction(max : top)
      for (int p = 0; p < BLOCK; p++) top = p < count && weights[p] > top ? weights[p] : top;
#pragma omp simd reduction(+ : total)
      for (int p = 0; p < BLOCK; p++) total += weights[p] = p < count ? decay(weights[p] - top) : 0;
      float fading = decay(s->top[head] - top);
      for (int d = 0; d < DIM; d++) sum[d] = s->sum[head][d] * fading;
      for (int p = 0; p < count; p++)
        for (int d = 0; d < DIM; d++) sum[d] += weights[p] * widen(v[p * DIM + d]);
      memcpy(s->sum[head], sum, sizeof sum);
      s->top[head] = top;
      s->total[head] = s->total[head] * fading + total;
    }
  }
}

// Each row attends to its prompt, and to its own tokens, to which it first adds `key` and `value`.
// `table` has, for each row: its own length so far, its prompt, and that one's length.
// A `room` is the positions that the caches have for each row and head.
void attend(const stored *query, const stored *key, const stored *value, stored *output, const int64_t (*table)[3],
            stored *own_keys, stored *own_values, int64_t own_room, const stored *prompt_keys,
            const stored *prompt_values, int64_t prompt_room, int64_t rows, float scale, int64_t threads) {
#pragma omp parallel for collapse(2) schedule(dynamic, 4) num_threads(threads)
  for (int64_t kv = 0; kv < KV_HEADS; kv++)
    for (int64_t row = 0; row < rows; row++) {
      int64_t place = row * KV_HEADS + kv, length = table[row][0];
      int64_t own = place * own_room * DIM, prompt = (table[row][1] * KV_HEADS + kv) * prompt_room * DIM;
      for (int d = 0; d < DIM; d++) {
        own_keys[own + (length / BLOCK * DIM + d) * BLOCK + length % BLOCK] = key[place * DIM + d];
        own_values[own + length * DIM + d] = value[place * DIM + d];
      }
      state s = {0};
      for (int head = 0; head < SHARING; head++) {
        s.top[head] = -INFINITY;
        for (int d = 0; d < DIM; d++) s.query[head][d] = widen(query[(place * SHARING + head) * DIM + d]) * scale;
      }
      take_in(&s, prompt_keys + prompt, prompt_values + prompt, table[row][2]);
      take_in(&s, own_keys + own, own_values + own, length + 1);
      for (int head = 0; head < SHARING; head++)
        for (int d = 0; d < DIM; d++) output[(place * SHARING + head) * DIM + d] = narrow(s.sum[head][d] / s.total[head]);
    }
}
