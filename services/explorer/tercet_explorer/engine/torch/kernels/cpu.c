// Attention for one new token in each row, on a CPU. cpu.py has it compiled, with these defined:
// BFLOAT16 (or float32), KEY_DIM and VALUE_DIM (of a head), KV_HEADS, SHARING (query heads for each key head),
// and LANES (a power of two that divides both dimensions).
//
// Vectors are spelled out. Left to itself, GCC reads values with gather instructions, which are several times slower.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 32
#define KEY_VECTORS (KEY_DIM / LANES)
#define VALUE_VECTORS (VALUE_DIM / LANES)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

#if BFLOAT16
typedef uint16_t stored;
INLINE floats load(const stored *numbers) {
  stored upper_halves __attribute__((vector_size(2 * LANES)));
  memcpy(&upper_halves, numbers, sizeof upper_halves);
  return (floats)(__builtin_convertvector(upper_halves, integers) << 16);
}
INLINE stored narrow(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, ties to even
}
#else
typedef float stored;
INLINE floats load(const stored *numbers) {
  floats result;
  memcpy(&result, numbers, sizeof result);
  return result;
}
INLINE stored narrow(float x) { return x; }
#endif

// exp(x) for x <= 0, to float32's precision. It is 0 below -80.
// With x = power * ln 2 + r, it is 2^power times a short series in r. ln 2 comes in two parts, to keep r precise.
INLINE floats decay(floats x) {
  integers is_tiny = x < -80;
  x = (floats)((integers)x & ~is_tiny);
  integers power = __builtin_convertvector(x * 1.44269504f - 0.5f, integers);
  floats whole = __builtin_convertvector(power, floats);
  floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  floats two_to_the_power = (floats)((power + 127) << 23);
  return (floats)((integers)(series * two_to_the_power) & ~is_tiny);
}

// One query head, and its softmax so far.
typedef struct {
  floats query[KEY_VECTORS], mixed[VALUE_VECTORS];
  floats total;  // the sum of its lanes is the softmax's denominator
  float top;
} head_state;

// A number for each key of a block.
typedef union {
  float numbers[BLOCK];
  floats vectors[BLOCK / LANES];
} block;

INLINE void prefetch(const stored *numbers, int count) {
  for (int byte = 0; byte < count * (int)sizeof(stored); byte += 64) __builtin_prefetch((const char *)numbers + byte);
}

// One head's scores for a block, of which `count` mean anything. Each key's products are first summed down to one vector, and
// then neighbours are added for the whole block at once, which is faster than a sum across the lanes for each key.
INLINE void score(const head_state *head, const stored *keys, const int32_t *slots, int count, block *scores) {
  float sums[2 * BLOCK * LANES];
  for (int p = 0; p < BLOCK; p++) {
    const stored *key = keys + (int64_t)slots[p < count ? p : 0] * KV_HEADS * KEY_DIM;
    floats sum = {0};
    UNROLLED for (int d = 0; d < KEY_VECTORS; d++) sum += head->query[d] * load(key + d * LANES);
    memcpy(sums + p * LANES, &sum, sizeof sum);
  }
  float *pairs = sums;
  UNROLLED for (int size = BLOCK * LANES / 2; size >= BLOCK; pairs += 2 * size, size /= 2)
#pragma omp simd
    for (int i = 0; i < size; i++) pairs[2 * size + i] = pairs[2 * i] + pairs[2 * i + 1];
  memcpy(scores, pairs, sizeof *scores);
}

// cap * tanh(scores / cap), from the exponential of a number that is never positive.
INLINE floats capped(floats scores, float cap) {
  integers signs = (integers)scores & INT32_MIN;
  floats x = (floats)((integers)scores ^ signs) / cap;
  floats faded = decay(-2 * x);
  floats far = (1 - faded) / (1 + faded);
  // Near 0 that difference would lose its digits, so a series takes over.
  floats near = x * (1 - x * x * (1.f / 3 - x * x * (2.f / 15 - x * x * (17.f / 315))));
  integers is_near = x < 0.2f;
  return (floats)(((integers)near & is_near) | ((integers)far & ~is_near) | signs) * cap;
}

// Add the keys and values in `count` slots, at most a block, to one head's softmax.
INLINE void take_in(head_state *head, const stored *keys, const stored *values, const int32_t *slots, int count,
                    float cap) {
  block weights;
  score(head, keys, slots, count, &weights);
  if (cap) UNROLLED for (int i = 0; i < BLOCK / LANES; i++) weights.vectors[i] = capped(weights.vectors[i], cap);
  for (int p = count; p < BLOCK; p++) weights.numbers[p] = -INFINITY;
  float top = head->top;
#pragma omp simd reduction(max : top)
  for (int p = 0; p < BLOCK; p++) top = weights.numbers[p] > top ? weights.numbers[p] : top;

  // What was summed so far is relative to the old top score, so it fades when a higher one comes.
  floats top_change = (floats){0} + (head->top - top);  // in every lane
  floats fading = decay(top_change);
  head->top = top;
  head->total *= fading;
  UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
    weights.vectors[i] = decay(weights.vectors[i] - top);
    head->total += weights.vectors[i];
  }

  floats mixed[VALUE_VECTORS];
  UNROLLED for (int d = 0; d < VALUE_VECTORS; d++) mixed[d] = head->mixed[d] * fading;
  for (int p = 0; p < count; p++) {
    const stored *value = values + (int64_t)slots[p] * KV_HEADS * VALUE_DIM;
    UNROLLED for (int d = 0; d < VALUE_VECTORS; d++) mixed[d] += weights.numbers[p] * load(value + d * LANES);
  }
  UNROLLED for (int d = 0; d < VALUE_VECTORS; d++) head->mixed[d] = mixed[d];
}

// The attention of one key head's queries over `length` slots. `keys` and `values` point at that head's part of slot 0.
INLINE void attend_to_slots(const stored *query, const stored *keys, const stored *values, const int32_t *slots,
                            int64_t length, float scale, float cap, const float *sinks, stored *output) {
  head_state heads[SHARING] = {0};
  for (int h = 0; h < SHARING; h++) {
    heads[h].top = sinks ? sinks[h] : -INFINITY;
    heads[h].total[0] = sinks ? 1 : 0;
    for (int d = 0; d < KEY_VECTORS; d++) heads[h].query[d] = load(query + h * KEY_DIM + d * LANES) * scale;
  }
  for (int64_t start = 0; start < length; start += BLOCK) {
    int count = length - start < BLOCK ? length - start : BLOCK;
    for (int64_t p = start; p < start + count; p++) {
      prefetch(values + (int64_t)slots[p] * KV_HEADS * VALUE_DIM, VALUE_DIM);
      if (p + BLOCK < length) prefetch(keys + (int64_t)slots[p + BLOCK] * KV_HEADS * KEY_DIM, KEY_DIM);
    }
    for (int h = 0; h < SHARING; h++) take_in(&heads[h], keys, values, slots + start, count, cap);
  }
  for (int h = 0; h < SHARING; h++) {
    float total = 0, mixed[VALUE_DIM];
    for (int lane = 0; lane < LANES; lane++) total += heads[h].total[lane];
    memcpy(mixed, heads[h].mixed, sizeof mixed);
    for (int d = 0; d < VALUE_DIM; d++) output[h * VALUE_DIM + d] = narrow(mixed[d] / total);
  }
}

// Each token's key and value go into its slot, and it attends to the last `window` slots of its row in `table`.
// The arguments are as interface.py describes them, and contiguous. Without `sinks` it is NULL, and without a `cap` 0.
void attend(const stored *query, const stored *key, const stored *value, stored *output, stored *keys, stored *values,
            const int32_t *table, const int64_t *rows, const int64_t *positions, const float *sinks,
            int64_t table_width, int64_t tokens, int64_t window, float scale, float cap, int64_t threads) {
#pragma omp parallel for schedule(dynamic, 2 * KV_HEADS) num_threads(threads)
  for (int64_t place = 0; place < tokens * KV_HEADS; place++) {
    int64_t token = place / KV_HEADS, kv = place % KV_HEADS;
    int64_t length = positions[token] + 1;
    int64_t first = length > window ? length - window : 0;
    const int32_t *slots = table + rows[token] * table_width;
    int64_t entry = (int64_t)slots[length - 1] * KV_HEADS + kv;  // of the new token in the cache
    memcpy(keys + entry * KEY_DIM, key + place * KEY_DIM, KEY_DIM * sizeof(stored));
    memcpy(values + entry * VALUE_DIM, value + place * VALUE_DIM, VALUE_DIM * sizeof(stored));
    attend_to_slots(query + place * SHARING * KEY_DIM, keys + kv * KEY_DIM, values + kv * VALUE_DIM, slots + first,
                    length - first, scale, cap, sinks ? sinks + kv * SHARING : NULL,
                    output + place * SHARING * VALUE_DIM);
  }
}
