/* Softmax and layer normalisation for CPU devices, over ROWS dense rows of COUNT values.
 * One work-item computes one row: its first WHOLE values as vecs, and the rest one by one.
 */

#define WHOLE (COUNT / WIDTH * WIDTH)

INLINE float total_of(vec value)
{
    float lanes[WIDTH], total = 0.0f;
    STORE(value, lanes);
    UNROLL for (int lane = 0; lane < WIDTH; lane++)
        total += lanes[lane];
    return total;
}

INLINE float largest_of(vec value)
{
    float lanes[WIDTH], largest = -INFINITY;
    STORE(value, lanes);
    UNROLL for (int lane = 0; lane < WIDTH; lane++)
        largest = MAX(largest, lanes[lane]);
    return largest;
}

#ifdef LOGARITHM

/* The exponentials wait in y, if that holds them exactly. */
#define KEEPS (sizeof(Y_TYPE) == 4)

kernel void softmax(global const X_TYPE *restrict x, global Y_TYPE *restrict y, int items)
{
    const int row = get_global_id(0) % ROWS, item = get_global_id(0) / ROWS;
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + row * COUNT;
    y += Y_OFFSET + item * Y_ITEM + row * COUNT;

    vec tops = (vec)(-INFINITY);
    for (int i = 0; i < WHOLE; i += WIDTH) {
        const vec value = READ(X, x + i);
        tops = MAX(tops, value);
    }
    float top = largest_of(tops);
    for (int i = WHOLE; i < COUNT; i++)
        top = MAX(top, READ_ONE(X, x + i));

    vec totals = ZERO;
    for (int i = 0; i < WHOLE; i += WIDTH) {
        const vec value = exp(READ(X, x + i) - top);
        if (KEEPS)
            WRITE(Y, value, y + i);
        totals += value;
    }
    float total = total_of(totals);
    for (int i = WHOLE; i < COUNT; i++)
        total += exp(READ_ONE(X, x + i) - top);

    const float factor = LOGARITHM ? log(total) : 1.0f / total;
    for (int i = 0; i < WHOLE; i += WIDTH) {
        const vec shifted = READ(X, x + i) - top;
        WRITE(Y, LOGARITHM ? shifted - factor : (KEEPS ? READ(Y, y + i) : exp(shifted)) * factor, y + i);
    }
    for (int i = WHOLE; i < COUNT; i++)
        WRITE_ONE(Y, LOGARITHM ? READ_ONE(X, x + i) - top - factor : exp(READ_ONE(X, x + i) - top) * factor, y + i);
}

#else

kernel void layer_norm(global const X_TYPE *restrict x, global const float *restrict scale,
                       global const float *restrict shift, global Y_TYPE *restrict y, int items)
{
    const int row = get_global_id(0) % ROWS, item = get_global_id(0) / ROWS;
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + row * COUNT;
    y += Y_OFFSET + item * Y_ITEM + row * COUNT;

    vec totals = ZERO;
    for (int i = 0; i < WHOLE; i += WIDTH)
        totals += READ(X, x + i);
    float total = total_of(totals);
    for (int i = WHOLE; i < COUNT; i++)
        total += READ_ONE(X, x + i);
    const float mean = total / COUNT;

    totals = ZERO;
    for (int i = 0; i < WHOLE; i += WIDTH) {
        const vec centred = READ(X, x + i) - mean;
        totals += centred * centred;
    }
    total = total_of(totals);
    for (int i = WHOLE; i < COUNT; i++)
        total += (READ_ONE(X, x + i) - mean) * (READ_ONE(X, x + i) - mean);
    const float factor = 1.0f / sqrt(total / COUNT + EPSILON);

    for (int i = 0; i < WHOLE; i += WIDTH)
        WRITE(Y, (READ(X, x + i) - mean) * factor * LOAD(scale + i) + LOAD(shift + i), y + i);
    for (int i = WHOLE; i < COUNT; i++)
        WRITE_ONE(Y, (READ_ONE(X, x + i) - mean) * factor * scale[i] + shift[i], y + i);
}

#endif
