// What the kernels share. All tensors are contiguous, and float32 or int64.
//
// No sum's order depends on the timing of threads, so a run repeats bit for bit.

#pragma once

#include <stdint.h>
#include <string.h>

typedef int64_t i64;

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INF __builtin_inff()
#define ALIGNED _Alignas(64)
// A loop whose iterations are independent, and so run in vector lanes.
#define EACH(i, count) _Pragma("omp simd") for (i64 i = 0; i < (count); i++)
// With fewer elements, waking the other threads takes longer than the work.
#define WORTH_THREADS 32768

float tanhf(float), logf(float), sqrtf(float);

// exp(x) = 2^n exp(r), with |r| <= ln(2) / 2 and a Taylor series for exp(r). It is within 2e-7.
// libm's vector form goes back to scalar code at minus infinity, which every masked score is.
static inline float exp_of(float x) {
    const float bounded = x > 88 ? 88 : x;
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the lowest bits.
    union { float value; uint32_t bits; } power = {bounded * 1.44269504f + 12582912.f};
    const float n = power.value - 12582912.f;
    // ln(2) is in two parts, of which the first times n is exact.
    const float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.f / 720 + r * (1.f / 5040);
    series = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * series));
    series = 1 + r * (1 + r * (0.5f + r * series));
    power.bits = (power.bits + 127) << 23;
    return x < -87 ? 0 : series * power.value;
}

static inline float sum_of(vec lanes) {
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    quad sum = ((quad *)&lanes)[0];
    for (int i = 1; i < LANES / 4; i++) sum += ((quad *)&lanes)[i];
    sum += (quad){sum[2], sum[3], sum[2], sum[3]};
    return sum[0] + sum[1];
}

static inline float dot(const float *a, const float *b, i64 size) {
    vec sums = {0};
    float rest = 0;
    i64 i = 0;
    for (; i + LANES <= size; i += LANES) sums += *(vec *)(a + i) * *(vec *)(b + i);
    for (; i < size; i++) rest += a[i] * b[i];
    return sum_of(sums) + rest;
}
