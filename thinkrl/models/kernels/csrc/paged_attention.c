// Attention for one new token a row, over the pages of the KV cache (arXiv 2309.06180).

#include "common.h"

// Keys that are taken together, so that each load of a query or of an output serves them all.
#define KEYS 4

// scores [count] = keys [count, size] @ query. Keys are `stride` apart.
static void score(const float *query, const float *keys, float *scores, i64 count, i64 size,
                  i64 stride) {
    for (i64 t = 0; t < count; t += KEYS) {
        const float *key[KEYS];
        for (int j = 0; j < KEYS; j++) key[j] = keys + MIN(t + j, count - 1) * stride;
        vec sums[KEYS] = {0};
        i64 d = 0;
        for (; d + LANES <= size; d += LANES)
            for (int j = 0; j < KEYS; j++) sums[j] += *(vec *)(query + d) * *(vec *)(key[j] + d);
        for (int j = 0; j < KEYS; j++) scores[t + j] = sum_of(sums[j]);
        for (; d < size; d++)
            for (int j = 0; j < KEYS; j++) scores[t + j] += query[d] * key[j][d];
    }
}

// output [size] = kept * output + weights [count] @ values [count, size], which are `stride` apart.
static void accumulate(float *output, float kept, const float *weights, const float *values,
                       i64 count, i64 size, i64 stride) {
    i64 d = 0;
    for (; d + 4 * LANES <= size; d += 4 * LANES) {
        vec *out = (vec *)(output + d), sums[4];
        for (int j = 0; j < 4; j++) sums[j] = kept * out[j];
        for (i64 t = 0; t < count; t++) {
            const vec *value = (const vec *)(values + t * stride + d);
            for (int j = 0; j < 4; j++) sums[j] += weights[t] * value[j];
        }
        for (int j = 0; j < 4; j++) out[j] = sums[j];
    }
    for (i64 i = d; i < size; i++) output[i] *= kept;
    for (i64 t = 0; d < size && t < count; t++)
        for (i64 i = d; i < size; i++) output[i] += weights[t] * values[t * stride + i];
}

// Store each row's key and value, and attend, with the online softmax (arXiv 1805.02867).
//
// query [rows, heads, size], key [rows, kv_heads, size], value [rows, kv_heads, value_size]
// keys, values [pages, page_size, kv_heads, size or value_size]
// table [rows, width]: the page of each run of page_size positions.
// positions [rows], sinks [heads] or null, output [rows, heads, value_size]
// A window or a soft cap of 0 is none.
void paged_attention(const float *query, const float *key, const float *value, float *keys,
                     float *values, const i64 *table, const i64 *positions, const float *sinks,
                     float *output, i64 rows, i64 heads, i64 kv_heads, i64 size, i64 value_size,
                     i64 width, i64 page_size, i64 window, float scale, float softcap) {
    const i64 group = heads / kv_heads;
#pragma omp parallel for collapse(2) schedule(guided)
    for (i64 r = 0; r < rows; r++)
        for (i64 h = 0; h < kv_heads; h++) {
#define SLOT(t) ((table[r * width + (t) / page_size] * page_size + (t) % page_size) * kv_heads + h)
            const i64 newest = positions[r], own = r * kv_heads + h;
            memcpy(keys + SLOT(newest) * size, key + own * size, 4 * size);
            memcpy(values + SLOT(newest) * value_size, value + own * value_size, 4 * value_size);

            float *out = output + own * group * value_size;
            float most[group], total[group], scores[page_size + KEYS];
            memset(out, 0, 4 * group * value_size);
            // A sink is a key whose value is 0.
            for (i64 g = 0; g < group; g++)
                most[g] = sinks ? sinks[h * group + g] : -INF, total[g] = sinks != NULL;

            for (i64 t = window ? MAX(0, newest + 1 - window) : 0, count; t <= newest; t += count) {
                count = MIN(page_size - t % page_size, newest + 1 - t);
                const i64 slot = SLOT(t);
                for (i64 g = 0; g < group; g++) {
                    score(query + (own * group + g) * size, keys + slot * size, scores, count, size,
                          kv_heads * size);
                    for (i64 i = 0; i < count; i++) scores[i] *= scale;
                    for (i64 i = 0; softcap && i < count; i++)
                        scores[i] = softcap * tanhf(scores[i] / softcap);
                    float top = most[g], sum = 0;
#pragma omp simd reduction(max : top)
                    for (i64 i = 0; i < count; i++) top = MAX(top, scores[i]);
#pragma omp simd reduction(+ : sum)
                    for (i64 i = 0; i < count; i++) sum += scores[i] = exp_of(scores[i] - top);
                    const float kept = exp_of(most[g] - top);
                    most[g] = top, total[g] = kept * total[g] + sum;
                    accumulate(out + g * value_size, kept, scores, values + slot * value_size,
                               count, value_size, kv_heads * value_size);
                }
            }
            for (i64 g = 0; g < group; g++)
                for (i64 i = 0; i < value_size; i++) out[g * value_size + i] /= total[g];
        }
}
