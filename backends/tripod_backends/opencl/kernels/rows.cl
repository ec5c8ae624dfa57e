/* Softmax and layer normalisation over ROWS dense rows of COUNT values.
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

kernel void softmax(global const float *restrict x, global float *restrict y, int items)
{
    const int row = get_global_id(0) % ROWS, item = get_global_id(0) / ROWS;
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + row * COUNT;
    y += Y_OFFSET + item * Y_ITEM + row * COUNT;

    vec tops = (vec)(-INFINITY);
    for (int i = 0; i < WHOLE; i += WIDTH) {
        const vec value = LOAD(x + i);
        tops = MAX(tops, value);
    }
    float top = largest_of(tops);
    for (int i = WHOLE; i < COUNT; i++)
        top = MAX(top, x[i]);

    vec totals = ZERO;
    for (int i = 0; i < WHOLE; i += WIDTH) {
        const vec value = exp(LOAD(x + i) - top);
        STORE(value, y + i);
        totals += value;
    }
    float total = total_of(totals);
    for (int i = WHOLE; i < COUNT; i++)
        total += y[i] = exp(x[i] - top);

    const float factor = LOGARITHM ? log(total) : 1.0f / total;
    for (int i = 0; i < WHOLE; i += WIDTH)
        STORE(LOGARITHM ? LOAD(x + i) - top - factor : LOAD(y + i) * factor, y + i);
    for (int i = WHOLE; i < COUNT; i++)
        y[i] = LOGARITHM ? x[i] - top - factor : y[i] * factor;
}

#else

kernel void layer_norm(global const float *restrict x, global const float *restrict scale,
                       global const float *restrict shift, global float *restrict y, int items)
{
    const int row = get_global_id(0) % ROWS, item = get_global_id(0) / ROWS;
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + row * COUNT;
    y += Y_OFFSET + item * Y_ITEM + row * COUNT;

    vec totals = ZERO;
    for (int i = 0; i < WHOLE; i += WIDTH)
        totals += LOAD(x + i);
    float total = total_of(totals);
    for (int i = WHOLE; i < COUNT; i++)
        total += x[i];
    const float mean = total / COUNT;

    totals = ZERO;
    for (int i = 0; i < WHOLE; i += WIDTH) {
        const vec centred = LOAD(x + i) - mean;
        totals += centred * centred;
    }
    total = total_of(totals);
    for (int i = WHOLE; i < COUNT; i++)
        total += (x[i] - mean) * (x[i] - mean);
    const float factor = 1.0f / sqrt(total / COUNT + EPSILON);

    for (int i = 0; i < WHOLE; i += WIDTH)
        STORE((LOAD(x + i) - mean) * factor * LOAD(scale + i) + LOAD(shift + i), y + i);
    for (int i = WHOLE; i < COUNT; i++)
        y[i] = (x[i] - mean) * factor * scale[i] + shift[i];
}

#endif
