// Flash attention (arXiv 2205.14135) over a prefix tree in depth-first order.
//
// Query i sees key j if j <= i < ends[j], and if any window holds both of their positions.
// Queries go in panels, one to a vector lane, so that a softmax never sums across lanes. The query
// heads of one key head share a panel. Head sizes must be multiples of 32.
//
// query, output [tokens, heads, size]; key, value [tokens, kv_heads, size]; lse [tokens, heads]

#include "common.h"

#define PANEL 32
#define RUN 64
// The rows of a matmul's tile, whose sums stay in vector registers.
#define TILE 4

typedef struct {
    const i64 *ends, *positions;
    i64 window, first, last, count, least_position;
    int token[PANEL], position[PANEL];
    i64 row[PANEL];  // in [tokens * heads]
} Panel;

// Describe the queries from number `start` on, among those that key head h serves.
static Panel panel_at(i64 start, i64 h, const i64 *ends, const i64 *positions, i64 window,
                      i64 tokens, i64 heads, i64 group) {
    Panel p = {ends, positions, window ? window : INT32_MAX, start / group};
    p.count = MIN(PANEL, tokens * group - start), p.least_position = positions[p.first];
    for (i64 q = 0; q < PANEL; q++) {
        const i64 own = start + MIN(q, p.count - 1);
        p.token[q] = p.last = own / group, p.position[q] = positions[p.last];
        p.row[q] = p.last * heads + h * group + own % group;
        p.least_position = MIN(p.least_position, p.position[q]);
    }
    return p;
}

// Move *key on to the next that any query may see, and return how many such follow each other.
static i64 next_run(const Panel *p, i64 *key) {
    i64 j = *key, count = 0;
    while (j <= p->last &&
           (p->ends[j] <= p->first || p->least_position - p->positions[j] >= p->window))
        j = p->ends[j] <= p->first ? p->ends[j] : j + 1;
    while (count < RUN && j + count <= p->last && p->ends[j + count] > p->first) count++;
    *key = j;
    return count;
}

// c [rows, columns] = a [rows, depth] @ b [depth, columns], plus what c held if `adds`.
static inline __attribute__((always_inline)) void matmul(
    float *c, i64 c_stride, const float *a, i64 a_stride, i64 a_step, const float *b, i64 b_stride,
    i64 rows, i64 columns, i64 depth, int adds) {
    for (i64 r = 0; r < rows; r += TILE)
        for (i64 n = 0; n < columns; n += 2 * LANES) {
            const float *own[TILE];
            for (int i = 0; i < TILE; i++) own[i] = a + MIN(r + i, rows - 1) * a_stride;
            vec sums[TILE][2] = {0};
#pragma GCC unroll 2
            for (i64 k = 0; k < depth; k++)
                for (int i = 0; i < TILE; i++)
                    for (int j = 0; j < 2; j++)
                        sums[i][j] += own[i][k * a_step] * ((vec *)(b + k * b_stride + n))[j];
            for (int i = 0; i < TILE; i++)
                for (int j = 0; j < 2 && r + i < rows; j++) {
                    vec *out = (vec *)(c + (r + i) * c_stride + n) + j;
                    if (adds) sums[i][j] += *out;
                    *out = sums[i][j];
                }
        }
}

// scores [count, PANEL] of the keys from `first` on, and minus infinity where one is not seen.
static void masked_scores(float scores[][PANEL], const Panel *p, const float *queries,
                          const float *keys, i64 stride, i64 first, i64 count, i64 size) {
    matmul(*scores, PANEL, keys + first * stride, stride, 1, queries, PANEL, count, PANEL, size, 0);
    for (i64 j = 0; j < count; j++) {
        const int key = first + j, end = p->ends[key], position = p->positions[key];
        const int window = p->window;
#pragma omp simd
        for (int q = 0; q < PANEL; q++) {
            const int is_near = p->position[q] - position < window;
            const int is_ancestor = (key <= p->token[q]) & (p->token[q] < end);
            scores[j][q] = is_ancestor & is_near ? scores[j][q] : -INF;
        }
    }
}

// `sinks` is [heads] or null, and a window of 0 is none.
void tree_attention(const float *query, const float *key, const float *value, const float *sinks,
                    float *output, float *lse, const i64 *ends, const i64 *positions, i64 tokens,
                    i64 heads, i64 kv_heads, i64 size, i64 window, float scale) {
    const i64 group = heads / kv_heads, stride = kv_heads * size;
#pragma omp parallel for collapse(2) schedule(dynamic, 2)
    for (i64 h = 0; h < kv_heads; h++)
        for (i64 start = 0; start < tokens * group; start += PANEL) {
            const Panel p = panel_at(start, h, ends, positions, window, tokens, heads, group);
            ALIGNED float queries[size][PANEL], out[size][PANEL], scores[RUN][PANEL];
            ALIGNED float most[PANEL], total[PANEL], kept[PANEL];
            for (int q = 0; q < PANEL; q++) {
                for (i64 d = 0; d < size; d++) queries[d][q] = scale * query[p.row[q] * size + d];
                // A sink is a key whose value is 0.
                most[q] = sinks ? sinks[p.row[q] % heads] : -__FLT_MAX__, total[q] = sinks != NULL;
            }
            memset(out, 0, sizeof out);

            for (i64 first = 0, count; (count = next_run(&p, &first)); first += count) {
                masked_scores(scores, &p, *queries, key + h * size, stride, first, count, size);
                memcpy(kept, most, sizeof most);
                for (i64 j = 0; j < count; j++) EACH(q, PANEL) most[q] = MAX(most[q], scores[j][q]);
                EACH(q, PANEL) total[q] *= kept[q] = exp_of(kept[q] - most[q]);
                for (i64 j = 0; j < count; j++)
                    EACH(q, PANEL) total[q] += scores[j][q] = exp_of(scores[j][q] - most[q]);
                for (i64 d = 0; d < size; d++) EACH(q, PANEL) out[d][q] *= kept[q];
                const float *values = value + first * stride + h * size;
                matmul(*out, PANEL, values, 1, stride, *scores, PANEL, size, PANEL, count, 1);
            }
            for (int q = 0; q < p.count; q++) {
                EACH(d, size) output[p.row[q] * size + d] = out[d][q] / total[q];
                lse[p.row[q]] = most[q] + logf(total[q]);
            }
        }
}

// grad_key and grad_value are [parts, tokens, kv_heads, size]. Each part sums its own panels, so
// that no two threads write to one place.
void tree_attention_backward(const float *grad, const float *query, const float *key,
                             const float *value, const float *output, const float *lse,
                             float *grad_query, float *grad_key, float *grad_value, i64 parts,
                             const i64 *ends, const i64 *positions, i64 tokens, i64 heads,
                             i64 kv_heads, i64 size, i64 window, float scale) {
    const i64 group = heads / kv_heads, stride = kv_heads * size;
#pragma omp parallel for
    for (i64 task = 0; task < parts * kv_heads; task++) {
        const i64 part = task / kv_heads, h = task % kv_heads;
        float *to_key = grad_key + part * tokens * stride + h * size;
        float *to_value = grad_value + part * tokens * stride + h * size;
        for (i64 t = 0; t < tokens; t++) EACH(d, size) to_key[t * stride + d] = 0;
        for (i64 t = 0; t < tokens; t++) EACH(d, size) to_value[t * stride + d] = 0;

        for (i64 start = part * PANEL; start < tokens * group; start += parts * PANEL) {
            const Panel p = panel_at(start, h, ends, positions, window, tokens, heads, group);
            ALIGNED float queries[size][PANEL], grads[size][PANEL], to_query[size][PANEL];
            ALIGNED float query_rows[PANEL][size], grad_rows[PANEL][size];
            ALIGNED float probs[RUN][PANEL], to_scores[RUN][PANEL], total[PANEL], along[PANEL];
            for (int q = 0; q < PANEL; q++) {
                const i64 at = p.row[q] * size;
                for (i64 d = 0; d < size; d++) {
                    queries[d][q] = query_rows[q][d] = scale * query[at + d];
                    grads[d][q] = grad_rows[q][d] = grad[at + d];
                }
                total[q] = lse[p.row[q]], along[q] = dot(grad + at, output + at, size);
            }
            memset(to_query, 0, sizeof to_query);

            for (i64 first = 0, count; (count = next_run(&p, &first)); first += count) {
                const i64 at = first * stride;
                const float *keys = key + at + h * size, *values = value + at + h * size;
                masked_scores(probs, &p, *queries, key + h * size, stride, first, count, size);
                matmul(*to_scores, PANEL, values, stride, 1, *grads, PANEL, count, PANEL, size, 0);
                for (i64 j = 0; j < count; j++)
                    EACH(q, PANEL) {
                        probs[j][q] = exp_of(probs[j][q] - total[q]);
                        to_scores[j][q] = probs[j][q] * (to_scores[j][q] - along[q]);
                    }
                matmul(*to_query, PANEL, keys, 1, stride, *to_scores, PANEL, size, PANEL, count, 1);
                matmul(to_key + at, stride, *to_scores, PANEL, 1, *query_rows, size, count, size,
                       p.count, 1);
                matmul(to_value + at, stride, *probs, PANEL, 1, *grad_rows, size, count, size,
                       p.count, 1);
            }
            for (int q = 0; q < p.count; q++)
                EACH(d, size) grad_query[p.row[q] * size + d] = scale * to_query[d][q];
        }
    }
}
