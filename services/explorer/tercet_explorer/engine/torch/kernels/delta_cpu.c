// One token of the gated delta rule for each row, on a CPU. delta_cpu.py has it compiled, with these defined:
// HEADS, KEY_HEADS, KEY_DIM and VALUE_DIM. All numbers are float32.
//
// States are far larger than a CPU's cache, so the time goes to fetching them. Here each is fetched once.
#include <math.h>
#include <stdint.h>

static float inverse_length(const float *vector, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int k = 0; k < KEY_DIM; k++) squares += vector[k] * vector[k];
  return 1 / sqrtf(squares + epsilon);
}

static void step_head(const float *query, const float *key, const float *value, float decay, float rate, float epsilon,
                      float *restrict state, float *restrict output) {
  float query_scale = inverse_length(query, epsilon) / sqrtf(KEY_DIM), key_scale = inverse_length(key, epsilon);
  float recalled[VALUE_DIM] = {0}, written[VALUE_DIM], read[VALUE_DIM] = {0};
  for (int k = 0; k < KEY_DIM; k++)
    for (int v = 0; v < VALUE_DIM; v++) recalled[v] += key[k] * state[k * VALUE_DIM + v];
  for (int v = 0; v < VALUE_DIM; v++) written[v] = (value[v] - decay * key_scale * recalled[v]) * rate * key_scale;
  for (int k = 0; k < KEY_DIM; k++)
    for (int v = 0; v < VALUE_DIM; v++) {
      float updated = decay * state[k * VALUE_DIM + v] + key[k] * written[v];
      state[k * VALUE_DIM + v] = updated;
      read[v] += query[k] * updated;
    }
  for (int v = 0; v < VALUE_DIM; v++) output[v] = read[v] * query_scale;
}

// The arguments are as interface.py describes them, and contiguous.
void step(const float *query, const float *key, const float *value, const float *log_decay, const float *rate,
          float *output, float *states, const int64_t *numbers, int64_t rows, float epsilon, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t place = 0; place < rows * HEADS; place++) {
    int64_t row = place / HEADS, head = place % HEADS;
    int64_t key_start = place / (HEADS / KEY_HEADS) * KEY_DIM;
    float *state = states + (numbers[row] * HEADS + head) * KEY_DIM * VALUE_DIM;
    float decay = log_decay[place] < -30 ? 0 : expf(log_decay[place]);  // subnormal numbers are slow
    step_head(query + key_start, key + key_start, value + place * VALUE_DIM, decay, rate[place], epsilon, state,
              output + place * VALUE_DIM);
  }
}
