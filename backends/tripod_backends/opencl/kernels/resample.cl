/* Takes dense [OUTER][COUNT][INNER] to [OUTER][RESULTS][INNER]. Each result along the middle axis is a weighted sum of
 * TAPS positions of that axis. Resizing, gathering and mirrored padding are this kernel.
 *
 * `taps` is [RESULTS][TAPS] pairs of a position and its weight. One work-item computes VECTORS vecs of one result.
 */

#define BLOCKS (INNER / (VECTORS * WIDTH))

kernel void resample(global const X_TYPE *restrict x, global const float2 *restrict taps, global Y_TYPE *restrict y,
                     int items)
{
    const uint id = get_global_id(0);
    const int inner = id % BLOCKS * (VECTORS * WIDTH), result = id / BLOCKS % RESULTS;
    const int outer = id / (BLOCKS * RESULTS) % OUTER, item = id / (BLOCKS * RESULTS * OUTER);
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + outer * (COUNT * INNER) + inner;
    y += Y_OFFSET + item * Y_ITEM + (outer * RESULTS + result) * INNER + inner;

    vec sums[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++)
        sums[v] = ZERO;

    for (int i = 0; i < TAPS; i++) {
        const float2 tap = taps[result * TAPS + i];
        UNROLL for (int v = 0; v < VECTORS; v++)
            sums[v] += tap.y * READ(X, x + (int)tap.x * INNER + v * WIDTH);
    }
    UNROLL for (int v = 0; v < VECTORS; v++)
        WRITE(Y, sums[v], y + v * WIDTH);
}
