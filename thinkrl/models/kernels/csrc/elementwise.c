// The element-wise parts of a decoder, each in one pass over memory.

#include "common.h"

// y [rows, width] = x / rms(x) * weight [width]
void rms_norm(const float *x, const float *weight, float *y, i64 rows, i64 width, float eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows * width; row += width) {
        const float scale = 1 / sqrtf(dot(x + row, x + row, width) / width + eps);
        EACH(i, width) y[row + i] = x[row + i] * scale * weight[i];
    }
}

// Each of the `parts` rows of grad_weight, which must be 0, gets the sum over its share of rows.
void rms_norm_backward(const float *grad, const float *x, const float *weight, float *grad_x,
                       float *grad_weight, i64 parts, i64 rows, i64 width, float eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 part = 0; part < parts; part++)
        for (i64 r = rows * part / parts; r < rows * (part + 1) / parts; r++) {
            const float *g = grad + r * width, *own = x + r * width;
            const float scale = 1 / sqrtf(dot(own, own, width) / width + eps);
            float along = 0;
#pragma omp simd reduction(+ : along)
            for (i64 i = 0; i < width; i++) along += g[i] * weight[i] * own[i];
            along *= scale * scale / width;
            EACH(i, width) {
                grad_x[r * width + i] = (g[i] * weight[i] - own[i] * along) * scale;
                grad_weight[part * width + i] += g[i] * own[i] * scale;
            }
        }
}

// y = silu(gate) * up
void swiglu(const float *gate, const float *up, float *y, i64 size) {
#pragma omp parallel for simd schedule(static, 4096) if (parallel : size > WORTH_THREADS)
    for (i64 i = 0; i < size; i++) y[i] = gate[i] / (1 + exp_of(-gate[i])) * up[i];
}

void swiglu_backward(const float *grad, const float *gate, const float *up, float *grad_gate,
                     float *grad_up, i64 size) {
#pragma omp parallel for simd schedule(static, 4096) if (parallel : size > WORTH_THREADS)
    for (i64 i = 0; i < size; i++) {
        const float sigmoid = 1 / (1 + exp_of(-gate[i])), silu = gate[i] * sigmoid;
        grad_gate[i] = grad[i] * up[i] * (sigmoid + silu * (1 - sigmoid));
        grad_up[i] = grad[i] * silu;
    }
}

// y [tokens, heads, size] = x * cos + rotate_half(x) * sin, with cos and sin [tokens, size].
// Its backward pass is the transpose of that linear map.
void rotary(const float *x, const float *cos, const float *sin, float *y, i64 tokens, i64 heads,
            i64 size, i64 is_transposed) {
    const i64 half = size / 2;
    const float sign = is_transposed ? -1 : 1;
#pragma omp parallel for if (tokens * heads * size > WORTH_THREADS)
    for (i64 t = 0; t < tokens; t++) {
        const float *c = cos + t * size, *into_low = sin + t * size + half * is_transposed;
        const float *into_high = sin + t * size + half * !is_transposed;
        for (i64 at = t * heads * size; at < (t + 1) * heads * size; at += size)
            EACH(i, half) {
                const float low = x[at + i], high = x[at + half + i];
                y[at + i] = low * c[i] - sign * high * into_low[i];
                y[at + half + i] = high * c[half + i] + sign * low * into_high[i];
            }
    }
}

// For each row of logits [rows, width], its log-sum-exp, and its mean under its softmax.
void softmax_sums(const float *logits, float *log_sum, float *mean, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 r = 0; r < rows; r++) {
        const float *z = logits + r * width;
        // Finite, so that a row that is all minus infinity gives that, and not NaN.
        float most = -__FLT_MAX__;
#pragma omp simd reduction(max : most)
        for (i64 i = 0; i < width; i++) most = MAX(most, z[i]);
        // In blocks, as one long sum in float32 would lose the unlikely tokens.
        double total = 0, total_weighted = 0;
        for (i64 first = 0; first < width; first += 512) {
            const i64 end = MIN(width, first + 512);
            float sum = 0, weighted = 0;
#pragma omp simd reduction(+ : sum, weighted)
            for (i64 i = first; i < end; i++) {
                const float p = exp_of(z[i] - most);
                sum += p, weighted += p * z[i];
            }
            total += sum, total_weighted += weighted;
        }
        log_sum[r] = most + logf(total), mean[r] = total_weighted / total;
    }
}

// Overwrite each logit z with exp(z - log_sum) * (offset + slope * (z - mean)). Those are [rows],
// and a null `slope` is 0.
void softmax_gradient(float *logits, const float *log_sum, const float *mean, const float *offset,
                      const float *slope, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 r = 0; r < rows; r++) {
        float *z = logits + r * width;
        const float total = log_sum[r], centre = mean[r], a = offset[r], b = slope ? slope[r] : 0;
        EACH(i, width)
            z[i] = exp_of(z[i] - total) * (slope ? a + b * (z[i] - centre) : a);
    }
}
