// Attention for one new token in each row, on a CPU. cpu.py compiles it, with these defined:
// BFLOAT16 (or float32), KEY_DIM and VALUE_DIM (of a head), KV_HEADS, SHARING (query heads for each key head),
// and LANES (a power of two that divides KEY_DIM).
#include <math.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 32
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
  float query[SHARING][KEY_DIM], mixed[SHARING][VALUE_DIM], top[SHARING], total[SHARING];
} state;

INLINE void prefetch(const stored *numbers, int count) {
  for (int byte = 0; byte < count * (int)sizeof(stored); byte += 64) __builtin_prefetch((const char *)numbers + byte);
}

// One head's scores for a block. Each key's products are first summed down to LANES numbers, and then neighbours
// are added for the whole block at once, which vectorizes better than one sum across a register for each key.
INLINE void score(const float *query, const stored *keys, const int32_t *slots, int count, float *scores) {
  float sums[2 * BLOCK * LANES];
  for (int p = 0; p < BLOCK; p++) {
    const stored *key = keys + (int64_t)slots[p < count ? p : 0] * KV_HEADS * KEY_DIM;
#pragma omp simd
    for (int lane = 0; lane < LANES; lane++) {
      float sum = 0;
#pragma GCC unroll 32
      for (int d = 0; d < KEY_DIM; d += LANES) sum += query[d + lane] * widen(key[d + lane]);
      sums[p * LANES + lane] = sum;
    }
  }
  float *pairs = sums;
#pragma GCC unroll 4
  for (int size = BLOCK * LANES / 2; size >= BLOCK; pairs += 2 * size, size /= 2)
#pragma omp simd
    for (int i = 0; i < size; i++) pairs[2 * size + i] = pairs[2 * i] + pairs[2 * i + 1];
  memcpy(scores, pairs, BLOCK * sizeof(float));
}

// Add the keys and values in `length` slots to the softmax. Both point at this key head's part of slot 0.
INLINE void take_in(state *s, const stored *keys, const stored *values, const int32_t *slots, int64_t length) {
  for (int64_t start = 0; start < length; start += BLOCK) {
    int count = length - start < BLOCK ? length - start : BLOCK;
    for (int64_t p = start; p < start + count; p++) {
      prefetch(values + (int64_t)slots[p] * KV_HEADS * VALUE_DIM, VALUE_DIM);
      if (p + BLOCK < length) prefetch(keys + (int64_t)slots[p + BLOCK] * KV_HEADS * KEY_DIM, KEY_DIM);
    }
    for (int head = 0; head < SHARING; head++) {
      float weights[BLOCK], mixed[VALUE_DIM], top = s->top[head], total = 0;
      score(s->query[head], keys, slots + start, count, weights);
#pragma omp simd reduction(max : top)
      for (int p = 0; p < BLOCK; p++) top = weights[p] > top ? weights[p] : top;
#pragma omp simd reduction(+ : total)
      for (int p = 0; p < BLOCK; p++) total += weights[p] = p < count ? decay(weights[p] - top) : 0;
      float fading = decay(s->top[head] - top);
      for (int d = 0; d < VALUE_DIM; d++) mixed[d] = s->mixed[head][d] * fading;
      for (int p = 0; p < count; p++) {
        const stored *value = values + (int64_t)slots[start + p] * KV_HEADS * VALUE_DIM;
        for (int d = 0; d < VALUE_DIM; d++) mixed[d] += weights[p] * widen(value[d]);
      }
      memcpy(s->mixed[head], mixed, sizeof mixed);
      s->top[head] = top;
      s->total[head] = s->total[head] * fading + total;
    }
  }
}

// Each token's key and value go into its slot, and it attends to the last `window` slots of its row in `table`.
// The arguments are as interface.py describes them, and contiguous.
void attend(const stored *query, const stored *key, const stored *value, stored *output, stored *keys, stored *values,
            const int32_t *table, const int64_t *rows, const int64_t *positions, int64_t table_width, int64_t tokens,
            int64_t window, float scale, int64_t threads) {
#pragma omp parallel for schedule(dynamic, 2 * KV_HEADS) num_threads(threads)
  for (int64_t place = 0; place < tokens * KV_HEADS; place++) {
    int64_t token = place / KV_HEADS, kv = place % KV_HEADS, length = positions[token] + 1;
    const int32_t *slots = table + rows[token] * table_width;
    int64_t entry = (int64_t)slots[length - 1] * KV_HEADS + kv, first = length > window ? length - window : 0;
    memcpy(keys + entry * KEY_DIM, key + place * KEY_DIM, KEY_DIM * sizeof(stored));
    memcpy(values + entry * VALUE_DIM, value + place * VALUE_DIM, VALUE_DIM * sizeof(stored));
    state s = {0};
    for (int head = 0; head < SHARING; head++) {
      s.top[head] = -INFINITY;
      for (int d = 0; d < KEY_DIM; d++) s.query[head][d] = widen(query[(place * SHARING + head) * KEY_DIM + d]) * scale;
    }
    take_in(&s, keys + kv * KEY_DIM, values + kv * VALUE_DIM, slots + first, length - first);
    for (int head = 0; head < SHARING; head++)
      for (int d = 0; d < VALUE_DIM; d++)
        output[(place * SHARING + head) * VALUE_DIM + d] = narrow(s.mixed[head][d] / s.total[head]);
  }
}
