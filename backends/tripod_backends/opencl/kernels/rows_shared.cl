/* Softmax and layer normalisation for GPUs, over ROWS dense rows of COUNT values.
 * One work-group of LANES, a power of two, computes one row. Neighbouring work-items take neighbouring values.
 */

#define EACH_VALUE(i) for (uint i = get_local_id(0); i < COUNT; i += LANES)

/* The largest or the sum of all the work-items' values, for each of them. */
INLINE float combined(float value, bool largest, local float *shared)
{
    const uint lane = get_local_id(0);
    shared[lane] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (uint apart = LANES / 2; apart > 0; apart /= 2) {
        if (lane < apart)
            shared[lane] = largest ? MAX(shared[lane], shared[lane + apart]) : shared[lane] + shared[lane + apart];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    return shared[0];
}

#ifdef LOGARITHM

kernel __attribute__((reqd_work_group_size(LANES, 1, 1)))
void softmax_shared(global const X_TYPE *restrict x, global Y_TYPE *restrict y, int items)
{
    local float tops[LANES], totals[LANES];
    const uint row = get_group_id(0) % ROWS, item = get_group_id(0) / ROWS;
    x += X_OFFSET + item * X_ITEM + row * COUNT;
    y += Y_OFFSET + item * Y_ITEM + row * COUNT;

    float top = -INFINITY, total = 0.0f;
    EACH_VALUE(i)
        top = MAX(top, READ(X, x + i));
    top = combined(top, true, tops);
    EACH_VALUE(i)
        total += exp(READ(X, x + i) - top);
    total = combined(total, false, totals);

    const float factor = LOGARITHM ? log(total) : 1.0f / total;
    EACH_VALUE(i) {
        const float shifted = READ(X, x + i) - top;
        WRITE(Y, LOGARITHM ? shifted - factor : exp(shifted) * factor, y + i);
    }
}

#else

kernel __attribute__((reqd_work_group_size(LANES, 1, 1)))
void layer_norm_shared(global const X_TYPE *restrict x, global const float *restrict scale,
                       global const float *restrict shift, global Y_TYPE *restrict y, int items)
{
    local float totals[LANES], squares[LANES];
    const uint row = get_group_id(0) % ROWS, item = get_group_id(0) / ROWS;
    x += X_OFFSET + item * X_ITEM + row * COUNT;
    y += Y_OFFSET + item * Y_ITEM + row * COUNT;

    float total = 0.0f, square = 0.0f;
    EACH_VALUE(i)
        total += READ(X, x + i);
    const float mean = combined(total, false, totals) / COUNT;
    EACH_VALUE(i) {
        const float centred = READ(X, x + i) - mean;
        square += centred * centred;
    }
    const float factor = 1.0f / sqrt(combined(square, false, squares) / COUNT + EPSILON);
    EACH_VALUE(i)
        WRITE(Y, (READ(X, x + i) - mean) * factor * scale[i] + shift[i], y + i);
}

#endif
