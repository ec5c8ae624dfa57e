/* Prepares the input of a product that multiplies in pairs; see PAIRS in product_vector.cl.
 *
 * That product adds inputs to weights, which is exact enough only if the two are of one size. One work-item takes one
 * row of DEPTH values, multiplies each by its channel's factor, and scales the row to a mean square of one. After the
 * row it writes the sum of the products of the row's own pairs, and what the row was divided by.
 */

INLINE float total_of(vec value)
{
#if WIDTH == 16
    const float8 eight = value.lo + value.hi;
#else
    const float8 eight = value;
#endif
    const float4 four = eight.lo + eight.hi;
    return (four.s0 + four.s2) + (four.s1 + four.s3);
}

kernel void balance(global const float *restrict x, global const float *restrict factors, global float *restrict y,
                    int items)
{
    const uint id = get_global_id(0), row = id % PIXELS, group = id / PIXELS % GROUPS, item = id / (PIXELS * GROUPS);
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + group * X_GROUP + row * X_PIXEL;
    y += Y_OFFSET + item * Y_ITEM + (group * PIXELS + row) * Y_PIXEL;
    factors += group * DEPTH;

    vec squares = ZERO;
    for (int k = 0; k < DEPTH; k += WIDTH) {
        const vec value = LOAD(x + k) * LOAD(factors + k);
        squares += value * value;
    }
    const float size = sqrt(total_of(squares) / DEPTH), scale = size > 0.0f ? 1.0f / size : 0.0f;

    vec pairs = ZERO;
    for (int k = 0; k < PAIRS; k += WIDTH) {
        const vec first = LOAD(x + k) * LOAD(factors + k) * scale;
        const vec second = LOAD(x + PAIRS + k) * LOAD(factors + PAIRS + k) * scale;
        STORE(first, y + k);
        STORE(second, y + PAIRS + k);
        pairs += first * second;
    }
    for (int k = 2 * PAIRS; k < DEPTH; k += WIDTH)
        STORE(LOAD(x + k) * LOAD(factors + k) * scale, y + k);
    y[DEPTH] = total_of(pairs);
    y[DEPTH + 1] = size;
}
