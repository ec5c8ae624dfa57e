/* What every GPU product does with four finished sums: scale, bias, residual, activation and the store.
 *
 * `bias` is [group][column], with each group's columns padded to a multiple of four. With SCALED, a factor for each
 * column follows in the same layout. Without ALIGNED, y and the residual are touched one element at a time.
 */

#define PIXELS (OUT_H * OUT_W)
#define QUADS CEIL_DIV(COLUMNS, 4)

INLINE void finish(float4 value, uint item, uint group, uint pixel, uint column, global const float4 *bias,
                   global const R_TYPE *residual, global Y_TYPE *y)
{
    const uint at = group * Y_GROUP + pixel * Y_PIXEL + column, quad = group * QUADS + column / 4;
    const uint from = R_OFFSET + item * R_ITEM + at, to = Y_OFFSET + item * Y_ITEM + at;
    if (SCALED)
        value *= bias[GROUPS * QUADS + quad];
    if (BIASED)
        value += bias[quad];
#if ALIGNED
    if (RESIDUAL)
        value += READ(R, residual + from);
    WRITE(Y, activate(value), y + to);
#else
    const uint last = MIN(3u, COLUMNS - 1 - column);
    if (RESIDUAL)
        value += (float4)(READ_ONE(R, residual + from), READ_ONE(R, residual + from + MIN(1u, last)),
                          READ_ONE(R, residual + from + MIN(2u, last)), READ_ONE(R, residual + from + last));
    value = activate(value);
    const float values[4] = {value.s0, value.s1, value.s2, value.s3};
    UNROLL for (uint c = 0; c < 4; c++) {
        if (c <= last)
            WRITE_ONE(Y, values[c], y + to + c);
    }
#endif
}
