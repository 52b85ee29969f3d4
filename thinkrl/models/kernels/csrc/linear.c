// A linear layer for the few rows of a decoding pass.
//
// A general matmul rearranges the weights at every call, which with few rows is half of its time.
// This one transposes the rows instead, and reads each weight once from where it lies.

#include "common.h"

// A tile's 12 sums stay in vector registers, of which AVX2 has 16.
#define OUTPUTS 6
#define ROWS (2 * LANES)

// y [rows, outputs] = x [rows, inputs] @ weight [outputs, inputs].T
// `panels` is scratch space for x, with its rows rounded up to a multiple of 32.
void decode_linear(const float *x, const float *weight, float *y, float *panels, i64 rows,
                   i64 inputs, i64 outputs) {
    const i64 num_panels = (rows + ROWS - 1) / ROWS;
    // While a tile is computed, each panel fetches its share of the next tile's weights.
    const i64 ahead = (OUTPUTS + num_panels - 1) / num_panels;
#pragma omp parallel
    {
#pragma omp for collapse(2)
        for (i64 p = 0; p < num_panels; p++)
            for (i64 first = 0; first < inputs; first += 32)
                for (i64 r = 0; r < ROWS; r++) {
                    // The last panel is padded with the last row.
                    const float *row = x + MIN(p * ROWS + r, rows - 1) * inputs;
                    for (i64 k = first; k < MIN(inputs, first + 32); k++)
                        panels[(p * inputs + k) * ROWS + r] = row[k];
                }

#pragma omp for schedule(guided, 4) nowait
        for (i64 n = 0; n < outputs; n += OUTPUTS)
            for (i64 p = 0; p < num_panels; p++) {
                const vec *panel = (const vec *)(panels + p * inputs * ROWS);
                const float *w[OUTPUTS], *next = weight + (n + OUTPUTS + p * ahead) * inputs;
                for (int i = 0; i < OUTPUTS; i++) w[i] = weight + MIN(n + i, outputs - 1) * inputs;
                vec sums[OUTPUTS][2] = {0};
#pragma GCC unroll 4
                for (i64 k = 0; k < inputs; k++) {
                    __builtin_prefetch(next + k * ahead, 0, 2);
                    const vec low = panel[2 * k], high = panel[2 * k + 1];
                    for (int i = 0; i < OUTPUTS; i++) {
                        sums[i][0] += w[i][k] * low;
                        sums[i][1] += w[i][k] * high;
                    }
                }
                float tile[OUTPUTS][ROWS];
                memcpy(tile, sums, sizeof tile);
                for (i64 r = 0; r < MIN(ROWS, rows - p * ROWS); r++)
                    for (i64 i = 0; i < MIN(OUTPUTS, outputs - n); i++)
                        y[(p * ROWS + r) * outputs + n + i] = tile[i][r];
            }
    }
}
